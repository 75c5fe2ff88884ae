"""Reading `config.json` as transformers does, which is imported only when a function here needs it."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.folder import ModelFiles
from fuseplane.models.config import TransformersConfig

NOT_BUILT_IN = "its architecture is not built in"


def own_code(raw: Mapping[str, Any]) -> str | None:
    """The model class that comes with a checkpoint."""
    classes = raw.get("auto_map")
    return classes.get("AutoModelForCausalLM") if isinstance(classes, Mapping) else None


def is_known(model_type: Any) -> bool:
    import transformers

    return str(model_type) in transformers.CONFIG_MAPPING


def known_keys(config_class: Any) -> set[str]:
    fields = (field.name for field in dataclasses.fields(config_class))
    return {*fields, *inspect.signature(config_class.__init__).parameters, *config_class.attribute_map}


def known_keys_of_type(model_type: Any) -> set[str]:
    import transformers

    return known_keys(transformers.CONFIG_MAPPING[model_type]) if is_known(model_type) else set()


def read_config(files: ModelFiles, raw: dict[str, Any], reason: str, trust: bool) -> TransformersConfig:
    listed = raw.get("architectures")
    name = str(listed[0] if isinstance(listed, list) and listed else raw.get("model_type") or "model of no stated type")
    try:
        config_class, model_class = _classes(files, raw, name, trust)
        config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(raw)))
        if model_class and model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()  # the class is the language model of a multimodal one
        if model_class is None and reason != NOT_BUILT_IN:
            raise CheckpointError(
                f"{files.name} cannot run, since {reason}, and transformers has no text-only {name}; "
                "choose another model"
            )
        if model_class is None or config.is_encoder_decoder:
            raise _unknown(files, name, raw)
        text = config.get_text_config()
        sizes = {"vocab_size": text.vocab_size, "max_position_embeddings": _context(text)}
        return TransformersConfig(**sizes, name=name, reason=reason, original=config, model_class=model_class)
    except CheckpointError:
        raise
    except Exception as error:
        cause = brief(error.__cause__ or error)  # transformers' validators wrap the complaint
        raise CheckpointError(
            f"{files.name} needs transformers, since {reason}, which cannot configure it ({cause}); correct config.json"
        ) from None


def _classes(files: ModelFiles, raw: dict[str, Any], name: str, trust: bool) -> tuple[Any, Any]:
    """The config's class, and the model's if there is one."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    code = own_code(raw)
    if is_known(raw.get("model_type")):
        is_ministral = raw["model_type"] == "mistral" and "layer_types" in raw  # as AutoConfig reads it
        config_class = transformers.CONFIG_MAPPING["ministral" if is_ministral else raw["model_type"]]
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        # A class that only borrows a known model's type may compute anything. One that transformers took in does not.
        is_same = model_class and (model_class.__name__ == name or _plain(name) == _plain(raw["model_type"]))
        if not code or is_same:
            return config_class, model_class
    if not code:
        raise _unknown(files, name, raw)
    if not trust:
        raise CheckpointError(f"{name} is code that comes with {files.name}; read it, then set trust_remote_code")
    if "AutoConfig" in raw["auto_map"] or not is_known(raw.get("model_type")):
        config_class = get_class_from_dynamic_module(raw["auto_map"]["AutoConfig"], files.name, **files.hub_arguments)
    return config_class, get_class_from_dynamic_module(code, files.name, **files.hub_arguments)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").removesuffix("forcausallm")


def _unknown(files: ModelFiles, name: str, raw: Mapping[str, Any]) -> CheckpointError:
    kind = raw.get("model_type")
    lack = "has no causal language model" if is_known(kind) else "knows no model"
    return CheckpointError(
        f"{files.name} is a {name}, which is not a decoder-only language model that is built in, "
        f"and transformers {lack} of model_type {kind!r:.60}; choose another model, or upgrade transformers. "
        "The encoders that are built in are BERT, RoBERTa and XLM-R"
    )


def _context(config: Any) -> int:
    length = max(int(getattr(config, "max_position_embeddings", None) or 0), 0) or 2048  # -1 is no limit
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [one for one in (rope, *rope.values()) if isinstance(one, dict)]
    # Past its original length such a RoPE changes with the longest sequence in the batch, and so for its neighbours.
    if changing := [one for one in kinds if one.get("rope_type") == "longrope" or "long_mscale" in one]:
        stated = getattr(config, "original_max_position_embeddings", None)
        return min(length, *(int(stated or one.get("original_max_position_embeddings", length)) for one in changing))
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length
