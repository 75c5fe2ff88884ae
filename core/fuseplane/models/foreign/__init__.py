"""Any other decoder-only model in transformers: its own module, run eagerly, with our attention and linear kernels."""

from typing import Any

from pydantic import ConfigDict

from fuseplane.compiler.graph import Value
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.files import ModelFiles
from fuseplane.models.config import ModelConfig
from fuseplane.models.scope import Scope


class ForeignConfig(ModelConfig):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    original: Any  # transformers' own
    model_class: Any


def read_config(files: ModelFiles, raw: dict[str, Any], overrides: dict[str, Any], trust: bool) -> ForeignConfig:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    listed = raw.get("architectures")
    name = listed[0] if isinstance(listed, list) and listed else raw.get("model_type") or "model of no stated type"
    is_known = str(raw.get("model_type")) in transformers.CONFIG_MAPPING
    own_code = None if is_known else (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if own_code and not trust:
        raise CheckpointError(f"{name} is code that comes with {files.name}; read it, then set trust_remote_code")
    unsupported = CheckpointError(
        f"{files.name} is a {name}, which is not a decoder-only language model that Fuseplane or transformers knows; "
        "choose another model, or upgrade transformers"
    )
    if not own_code and not is_known:
        raise unsupported
    try:
        options = {"trust_remote_code": bool(own_code), **files.hub_arguments, **overrides}
        config = transformers.AutoConfig.from_pretrained(files.name, **options)
        if own_code:
            model_class = get_class_from_dynamic_module(own_code, files.name, **files.hub_arguments)
        else:
            model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot configure {files.name} ({brief(error)}); correct config.json"
        ) from None
    if model_class is None or config.is_encoder_decoder or (listed and model_class.__name__ != name):
        raise unsupported
    text = config.get_text_config()
    return ForeignConfig(
        vocab_size=text.vocab_size, max_position_embeddings=_context(text), original=config, model_class=model_class
    )


def _context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    length = getattr(config, "max_position_embeddings", None) or 2048
    # Past its original length this RoPE changes with the longest sequence in the batch, and so for its neighbours.
    return int(rope.get("original_max_position_embeddings", length) if rope.get("rope_type") == "longrope" else length)


def forward(scope: Scope, config: ForeignConfig) -> Value:
    from fuseplane.models.foreign.module import ForeignModule

    return ForeignModule(config.model_class, config.original, scope).record(scope.step)
