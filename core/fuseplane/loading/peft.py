"""Reading a LoRA adapter that PEFT has saved, and merging one into its base as that loads."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fuseplane.backend import Cut
from fuseplane.config.base import describe
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.files import ADAPTER_CONFIG, open_model
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.named import OTHER_PARTS, NamedStore, decoder_name
from fuseplane.models.config import ModelConfig, TransformersConfig

_WEIGHTS = "adapter_model.safetensors"
_MERGE = "merge it with PEFT's `merge_and_unload`, and give the result as the model"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
# They matter only in training, or the tensors show what they say. Any other setting that is on is refused.
_HARMLESS = {
    *("auto_mapping", "bias", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_config", "megatron_core"),
    *("modules_to_save", "peft_version", "qalora_group_size", "runtime_config", "target_modules", "task_type"),
    *("astra_config", "corda_config", "loftq_config", "lora_ga_config"),
}
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class _Config(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str
    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    init_lora_weights: bool | str = True


class Factors(NamedTuple):
    """A module's output gains `x @ a.T @ b.T`. Both are float32, and `b` includes the scale."""

    a: Tensor
    b: Tensor
    is_lookup: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """The module's outputs and inputs."""
        return len(self.b), self.a.shape[1]


class Contents(NamedTuple):
    """By the model's own names."""

    modules: dict[str, Factors]
    whole: dict[str, Tensor]  # tensors that take the place of the base's


@dataclass(frozen=True)
class PeftAdapter:
    files: ModelFiles

    @cached_property
    def config(self) -> _Config:
        if (stored := self.files.read_json(ADAPTER_CONFIG)) is None:
            raise self.error(f"has no {ADAPTER_CONFIG}", "give a folder that PEFT has saved")
        try:
            config = _Config(**{name: value for name, value in stored.items() if value is not None})
        except ValidationError as error:
            raise CheckpointError(f"in {ADAPTER_CONFIG} of {self.files.name}, {describe(error, _Config)}") from None
        if config.peft_type.upper() != "LORA":
            raise self.error(f"has peft_type={config.peft_type:.40}, and only LORA is supported", _MERGE)
        if str(config.init_lora_weights).lower() not in _PLAIN_STARTS:
            raise self.error(f"has init_lora_weights={config.init_lora_weights!s:.40}, which changes the base", _MERGE)
        for name, value in (config.model_extra or {}).items():
            if value and name not in _HARMLESS:
                raise self.error(f"sets {name:.60}, which is not supported", _MERGE)
        return config

    @property
    def paths(self) -> list[Path]:
        """The files that decide what it does."""
        if (weights := self.files.find(_WEIGHTS)) is None:
            raise self.error(f"has no {_WEIGHTS}", "save it with PEFT's `save_pretrained`, as safetensors")
        return [*filter(None, [self.files.find(ADAPTER_CONFIG)]), weights]

    def open_base(self, download_dir: str | None) -> ModelFiles:
        if not (name := self.config.base_model_name_or_path):
            raise self.error("names no base model", f"set base_model_name_or_path in its {ADAPTER_CONFIG}")
        self.files.check_unchanged(*self.paths)
        try:
            base = open_model(name, self.config.revision, download_dir)
        except CheckpointError as error:
            raise CheckpointError(f"{self.files.name} is an adapter of {name}, and {error}") from None
        base.include(self.files)
        return base

    def read(self, model: ModelConfig) -> Contents:
        pairs: defaultdict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
        contents, config = Contents({}, {}), self.config

        def own(name: str) -> str:
            if model.is_encoder:
                return re.sub(r"^(bert|roberta)\.", "", name)
            return name if isinstance(model, TransformersConfig) else decoder_name(name, model.names)

        for name, tensor in self._tensors().items():
            if match := _FACTOR.fullmatch(name):
                pairs[match[1], bool(match[2])][match[3]] = tensor.float()
            else:
                contents.whole[own(name.replace(".base_layer.", "."))] = tensor
        for (name, is_lookup), pair in pairs.items():
            rank, a, b = _matching(config.rank_pattern, name, config.r), pair.get("A"), pair.get("B")
            if a is None or b is None or (a.ndim, b.ndim) != (2, 2) or (len(a), b.shape[1]) != (rank, rank):
                raise self.error(
                    f"has no two matrices of rank {rank} for {name}", f"check that {ADAPTER_CONFIG} is its own"
                )
            b = b * (_matching(config.alpha_pattern, name, config.lora_alpha) / rank ** (1 - config.use_rslora / 2))
            if not all(one.to(torch.bfloat16).isfinite().all() for one in (a, b)):
                raise self.error(f"has values for {name} that are not finite", "use an earlier checkpoint of it")
            contents.modules[own(f"{name}.")[:-1]] = Factors(a, b, is_lookup)
        if not contents.modules:
            raise self.error("adapts no module of a text model", "check how it was saved")
        return contents

    def unties(self, model: ModelConfig, is_quantized: bool) -> bool:
        """Whether merging it parts a tied output layer from the embedding. Raises if it cannot be merged."""
        remedy = "give its base as the model, and the adapter through enable_lora"
        if is_quantized:
            raise self.error("cannot be merged into a quantised checkpoint", remedy)
        is_tied = getattr(getattr(model, "original", model), "tie_word_embeddings", False)
        unties = is_tied and any("embed" in name or "lm_head" in name for name in self._tensors())
        if unties and isinstance(model, TransformersConfig):
            raise self.error("changes a tied embedding, which the transformers backend cannot merge", remedy)
        return unties

    def merged_into(self, base: NamedStore, model: ModelConfig, unties: bool) -> NamedStore:
        return _MergedStore(base, self, model, unties)

    def error(self, cause: str, remedy: str) -> CheckpointError:
        return CheckpointError(f"the adapter {self.files.name} {cause}; {remedy}")

    def misfit(self, name: str, ours: tuple[int, ...], theirs: tuple[int, ...] | None) -> CheckpointError:
        found = f"has as {list(theirs)}" if theirs else "lacks"
        base = self.config.base_model_name_or_path or "the model that it was trained on"
        return self.error(f"is for a {name} of shape {list(ours)}, which this model {found}", f"use it with {base}")

    def _tensors(self) -> dict[str, Tensor]:
        """Without those of the parts that generating text does not run."""
        path = self.paths[-1]
        try:
            with self.files.unchanged(), safe_open(path, framework="pt", backend="pread") as file:
                names = [name for name in file.keys() if not OTHER_PARTS.search(name)]  # noqa: SIM118
                return {name.removeprefix("base_model.model."): file.get_tensor(name) for name in names}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is truncated or damaged ({brief(error)}); save it again") from None


def _matching(patterns: dict[re.Pattern[str], Any], module: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the end of the name."""
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key.pattern})$", module)), default)


class _MergedStore(NamedStore):
    """The base's tensors with the adapter added, in float32."""

    def __init__(self, base: NamedStore, adapter: PeftAdapter, model: ModelConfig, unties: bool) -> None:
        super().__init__(base, {"lm_head.weight": f"{model.names.table}.weight"} if unties else {}, ())
        self.unused = base.unused
        modules, self._whole = adapter.read(model)
        self._factors = {f"{name}.weight": one for name, one in modules.items()}
        shapes = [(name, one.sizes[:: -1 if one.is_lookup else 1]) for name, one in self._factors.items()]
        for name, shape in (*shapes, *((name, tuple(one.shape)) for name, one in self._whole.items())):
            if (found := self.describe(name)) is None or found[0] != shape:
                raise adapter.misfit(name, shape, found and found[0])

    def read(self, name: str) -> Tensor:
        tensor = self._whole[name] if name in self._whole else super().read(name)
        if (factors := self._factors.get(name)) is None:
            return tensor
        a, b, is_lookup = factors
        return tensor.to(torch.float32, copy=True).addmm_(*((a.T, b.T) if is_lookup else (b, a)))

    def read_part(self, name: str, cut: Cut) -> Tensor:
        is_changed = name in self._factors or name in self._whole
        return cut.of(self.read(name)) if is_changed else super().read_part(name, cut)
