"""Checking LoRA adapters against the model, and keeping a copy of each for the engine to load when it needs it."""

import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import safetensors.torch
import torch

from fuseplane.backend import Parameter
from fuseplane.compiler.lora import lora_targets
from fuseplane.compiler.trace import trace
from fuseplane.config import EngineSettings
from fuseplane.engine.messages import LoraFile
from fuseplane.errors import CheckpointError, RequestError
from fuseplane.inputs import LoRARequest
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.files import open_model
from fuseplane.loading.peft import Contents, PeftAdapter
from fuseplane.log import logger

_MERGE = "give the adapter as the model, which merges it"
_LEAST_KEPT = 32


class LoadedLora:
    """A temporary file that lasts while a name or a request refers to this, whatever becomes of the original."""

    def __init__(self, name: str, adapter: PeftAdapter, content: bytes) -> None:
        self.files = adapter.files
        with tempfile.NamedTemporaryFile(prefix="fuseplane-lora-", delete=False) as copy:
            weakref.finalize(self, _remove, Path(copy.name), os.getpid())
            copy.write(content)
        self.file = LoraFile(name, copy.name, f"{sha256(content).hexdigest()} {name}")


class Loras:
    """Any thread may call it."""

    def __init__(self, settings: EngineSettings, model: ModelDescription) -> None:
        self._settings, self._model = settings, model
        targets = lora_targets(trace(model), settings).values()
        self._sizes = {name: sizes for target in targets for name, sizes in target.whole_sizes()}
        self._recent: OrderedDict[tuple[str, str], LoadedLora] = OrderedDict()
        self._lock = threading.Lock()

    def resolve(self, request: LoRARequest) -> LoadedLora:
        """The adapter as its folder now has it."""
        key = request.lora_name, os.fspath(request.lora_path)
        with self._lock:
            known = self._recent.pop(key, None)
            if known is None or request.load_inplace or not _is_current(known):
                known = self.load(*key)
            self._recent[key] = known
            if len(self._recent) > (self._settings.max_cpu_loras or max(self._settings.max_loras, _LEAST_KEPT)):
                self._recent.popitem(last=False)
            return known

    def load(self, name: str, path: str) -> LoadedLora:
        """Raises `RequestError` unless the engine can run it exactly."""
        try:
            adapter = PeftAdapter(open_model(path, None, self._settings.download_dir))
            contents = adapter.read(self._model.config)
            tensors = self._checked(adapter, contents)
            self._check_whole(adapter, contents)
            loaded = LoadedLora(name, adapter, safetensors.torch.save(tensors))
        except CheckpointError as error:
            raise RequestError(str(error)) from None
        except OSError as error:
            raise RequestError(f"the adapter {path} cannot be copied ({error.strerror}); make room in TMPDIR") from None
        base = adapter.config.base_model_name_or_path
        if base and Path(base).name.lower() != Path(self._model.files.name).name.lower():
            logger.warning("the adapter %s fits this model, but was trained on %s", path, base)
        return loaded

    def _checked(self, adapter: PeftAdapter, contents: Contents) -> dict[str, torch.Tensor]:
        tensors, settings = dict[str, torch.Tensor](), self._settings
        for name, factors in contents.modules.items():
            kind = name.rpartition(".")[2]
            if settings.lora_target_modules and kind not in settings.lora_target_modules:
                raise adapter.error(f"adapts {name}", f"add {kind} to lora_target_modules")
            if name not in self._sizes and (kind == "kv_b_proj" or ".experts." in name):
                raise adapter.error(f"adapts {name}, which cannot differ between requests", _MERGE)
            if factors.sizes != self._sizes.get(name):
                raise adapter.misfit(name, factors.sizes, self._sizes.get(name))
            if (rank := len(factors.a)) > settings.max_lora_rank:
                raise adapter.error(f"has rank {rank} in {name}", f"raise max_lora_rank from {settings.max_lora_rank}")
            tensors |= {f"{name}.a": factors.a.to(self._model.dtype), f"{name}.b": factors.b.to(self._model.dtype)}
        if name := next((name for name, one in tensors.items() if not one.isfinite().all()), ""):
            raise adapter.error(f"has values for {name[:-2]} that overflow float16", "choose dtype=bfloat16")
        return tensors

    def _check_whole(self, adapter: PeftAdapter, contents: Contents) -> None:
        """PEFT saves an embedding that it adapts. That is harmless while it is the base's own, up to a rounding."""
        source = self._model.open_weights(self._settings.load_format) if contents.whole else None
        is_tied = getattr(self._model.config, "tie_word_embeddings", False)
        for name, tensor in contents.whole.items():
            stored = name.replace("lm_head", self._model.config.names.table) if is_tied else name
            parameter = Parameter(stored, tuple(tensor.shape), torch.bfloat16)
            with suppress(CheckpointError):
                assert source is not None
                source.check(parameter)
                if torch.allclose(source.parameter(parameter), tensor.to(torch.bfloat16), rtol=2**-7, atol=1e-7):
                    continue
            raise adapter.error(f"has its own {name}, and requests can differ only in low-rank weights", _MERGE)


def _is_current(loaded: LoadedLora) -> bool:
    with suppress(CheckpointError):
        loaded.files.check_unchanged()
        return Path(loaded.file.path).exists()
    return False


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child that exits
        path.unlink(missing_ok=True)
