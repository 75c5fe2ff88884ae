"""What makes a batch job the same job, besides its requests: the settings and the files that decide the answers."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuseplane.config import EngineSettings
from fuseplane.loading.files import is_adapter, open_model
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.shards import find_shards
from fuseplane.text import tokenizer_files

# Those that change only speed or memory may differ when a job resumes. Outputs store the digest of this tuple's values.
_SETTINGS = (
    *("model", "revision", "tokenizer", "skip_tokenizer_init", "chat_template", "dtype", "quantization"),
    *("load_format", "kv_cache_dtype", "max_model_len", "hf_overrides", "generation_config", "seed"),
)
_IF_CHANGED = {
    *("runner", "convert", "pooler_config"),
    "tool_call_parser",
    "reasoning_parser",
    "default_chat_template_kwargs",
    "chat_template_content_format",
}  # these count unless at their defaults
_MODEL_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", "quantize_config.json")


def settings_digest(settings: EngineSettings, served_names: list[str]) -> str:
    values = {name: getattr(settings, name) for name in _SETTINGS}
    values |= settings.model_dump(include=_IF_CHANGED, exclude_defaults=True)
    if Path(settings.model).exists():
        values["model"] = str(Path(settings.model).resolve())
    return hashlib.blake2b(repr((values, served_names)).encode(), digest_size=4).hexdigest()


def files_digest(settings: EngineSettings, model: ModelFiles, tokenizer: ModelFiles, lora_modules: list[str]) -> str:
    """Of their contents, so a model that is copied or downloaded again is the same model."""
    modules = dict(sorted(module.split("=", 1) for module in lora_modules))
    adapters = [open_model(path, None, settings.download_dir) for path in modules.values()]
    adapter_paths: list[Path] = []
    if (is_merged := is_adapter(model)) or adapters:
        from fuseplane.loading.peft import PeftAdapter

        if is_merged:
            adapters.append(model)
            model = PeftAdapter(model).open_base(settings.download_dir)
            adapter_paths += () if settings.skip_tokenizer_init else _find(settings, model, tokenizer_files.FILES)
        adapter_paths += (path for files in adapters for path in PeftAdapter(files).paths)
    paths = list(_find(settings, model, _MODEL_FILES))
    if settings.runner != "generate" and model.find("modules.json"):
        from fuseplane.loading.pooling import module_files

        paths += filter(None, map(model.find, module_files(model, settings.load_format != "dummy")))
    if settings.load_format != "dummy" and paths:  # a folder with no config gets the engine's own error
        paths += find_shards(model)
    paths += dict.fromkeys(path for files in (model, tokenizer) if files.container for path in files.container.paths)
    if not settings.skip_tokenizer_init:
        paths += _find(settings, tokenizer, tokenizer_files.FILES)
    if settings.chat_template and os.path.isfile(settings.chat_template):  # noqa: PTH113 - it may be too long for Path
        paths.append(Path(settings.chat_template))
    with ThreadPoolExecutor() as pool:
        parts = (*pool.map(_digest, paths + adapter_paths), *(ascii(name).encode() for name in modules))
        return hashlib.blake2b(b"".join(parts), digest_size=4).hexdigest()


def _find(settings: EngineSettings, files: ModelFiles, names: Iterable[str]) -> Iterator[Path]:
    code = [name for name in files.names() if name.endswith(".py")] if settings.trust_remote_code else []
    return filter(None, map(files.find, (*names, *sorted(code))))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
