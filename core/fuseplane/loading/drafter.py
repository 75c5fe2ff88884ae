"""What `speculative_config` has run beside the model: a smaller model, or a draft head."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from fuseplane.backend.formats import Role
from fuseplane.config import EngineSettings
from fuseplane.config.speculative import SpeculativeConfig
from fuseplane.errors import SettingsError
from fuseplane.loading.description import ModelDescription, describe_model
from fuseplane.loading.files import open_model
from fuseplane.models.draft_head import with_hidden_output
from fuseplane.plugins import Plugins

_EAGLE3_KEYS = {"speculators_model_type", "draft_vocab_size", "eagle_config"}  # of a config.json


@dataclass(frozen=True)
class Drafter:
    method: Literal["draft_model", "mtp", "eagle3"]
    settings: EngineSettings
    model: ModelDescription
    target: ModelDescription  # whose graph also gives what a head reads
    shared_roles: tuple[Role, ...] = ()  # of the weights that a head takes from the target

    @property
    def is_head(self) -> bool:
        return self.method != "draft_model"


def describe_drafter(
    given: EngineSettings, target: ModelDescription, plugins: Plugins, may_download_weights: bool = True
) -> Drafter | None:
    config = SpeculativeConfig(**given.speculative_config) if given.speculative_config else None
    if config is None or config.is_ngram:
        return None
    if (size := config.draft_tensor_parallel_size or 1) not in (1, given.tensor_parallel_size):
        raise SettingsError(f"draft_tensor_parallel_size={size} is neither 1 nor tensor_parallel_size; leave it out")
    plain: dict[str, Any] = {"speculative_config": None, "enable_return_hidden_states": False}
    if given.compilation_config.debug_dump_path:
        plain["compilation_config"] = given.compilation_config.model_copy(update={"debug_dump_path": None})
    settings = given.model_copy(update=plain)
    if config.method == "mtp":
        return _mtp(config, settings, target)
    own = {"model": config.model, "quantization": config.quantization, "revision": config.revision}
    settings = settings.model_copy(update={**own, "hf_overrides": {}})
    files = open_model(settings.model, settings.revision, settings.download_dir, plugins)
    is_eagle3 = config.method == "eagle3" or _EAGLE3_KEYS.intersection(files.read_json("config.json") or ())
    if config.method == "draft_model" or not is_eagle3:
        return _draft_model(config, settings, target, plugins, may_download_weights)
    from fuseplane.loading.eagle3 import describe_eagle3

    model = describe_eagle3(files, settings, target, plugins, may_download_weights)
    shared: tuple[Role, ...] = ("embedding",) if model.head.has_lm_head else ("embedding", "head")
    target = replace(target, architecture=with_hidden_output(target.architecture, model.depths))
    return Drafter("eagle3", settings, model, target, shared)


def _mtp(config: SpeculativeConfig, settings: EngineSettings, target: ModelDescription) -> Drafter:
    from fuseplane.models.mtp import HEADS

    if config.model not in (None, settings.model):
        raise SettingsError(f"an MTP head is read from the model's own checkpoint; leave out model={config.model}")
    if (forward := HEADS.get(type(target.config))) is None:
        raise SettingsError(f"{target.files.name} is of a family that has no MTP head here; choose another method")
    model = replace(target, architecture=replace(target.architecture, forward=forward))
    target = replace(target, architecture=with_hidden_output(target.architecture))
    return Drafter("mtp", settings, model, target, ("embedding", "head"))


def _draft_model(
    config: SpeculativeConfig, given: EngineSettings, target: ModelDescription, plugins: Plugins, may_download: bool
) -> Drafter:
    own = {
        "tensor_parallel_size": config.draft_tensor_parallel_size or given.tensor_parallel_size,
        "max_model_len": None,
        "model_impl": "auto",
        "batch_invariant": False,
        "preemption_mode": "recompute",
        "scheduler_delay_factor": 0,
        "enable_chunked_prefill": True,
    }
    settings = given.model_copy(update=own)
    model = describe_model(settings, plugins, may_download)
    if (size := model.config.vocab_size) != target.config.vocab_size:
        raise SettingsError(
            f"the draft model {config.model} has a vocabulary of {size}, and the model one of "
            f"{target.config.vocab_size}; choose a draft model with the same tokenizer"
        )
    return Drafter(
        "draft_model", settings, replace(model, max_context=min(model.max_context, target.max_context)), target
    )
