"""The built-in architectures, as a plugin. Every start loads it, so it imports only the model that is asked for."""

from importlib import import_module
from typing import NamedTuple

from fuseplane.backend import hookimpl
from fuseplane.models.config import Architecture, Stacking


class Family(NamedTuple):
    name: str  # in `architectures`
    module: str  # of this package. It may define `STACKING`
    config: str
    forward: str = "forward"


class Wrapper(NamedTuple):
    name: str  # in `architectures`
    text_type: str  # where `text_config` has no `model_type`
    unread: tuple[str, ...] = ()  # keys of `text_config` that transformers applies only to the text model alone


# By `model_type`. Of two types for one name, transformers knows the first.
FAMILIES = {
    "bert": Family("BertModel", "bert", "BertConfig"),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", "deepseek", "DeepseekV2Config"),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", "deepseek", "DeepseekV3Config"),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", "deepseek_v32", "DeepseekV32Config"),
    "ernie4_5": Family("Ernie4_5ForCausalLM", "llama_like", "ErnieConfig"),
    "gemma3_text": Family("Gemma3ForCausalLM", "gemma3", "Gemma3Config"),
    "gemma4_text": Family("Gemma4ForCausalLM", "gemma4", "Gemma4Config"),
    "glm4_moe": Family("Glm4MoeForCausalLM", "glm4_moe", "Glm4MoeConfig"),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", "deepseek_v32", "GlmMoeDsaConfig"),
    "gpt_oss": Family("GptOssForCausalLM", "gpt_oss", "GptOssConfig"),
    "granite": Family("GraniteForCausalLM", "granite", "GraniteConfig"),
    "kimi_k2": Family("DeepseekV3ForCausalLM", "deepseek", "DeepseekV3Config"),
    "lfm2": Family("Lfm2ForCausalLM", "lfm2", "Lfm2Config"),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", "lfm2_moe", "Lfm2MoeConfig"),
    "llama": Family("LlamaForCausalLM", "llama", "LlamaConfig"),
    "mimo": Family("MiMoForCausalLM", "qwen2", "Qwen2Config"),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", "minimax_m2", "MiniMaxM2Config"),
    "ministral3": Family("Ministral3ForCausalLM", "ministral3", "Ministral3Config"),
    "mistral": Family("MistralForCausalLM", "llama", "MistralConfig"),
    "mixtral": Family("MixtralForCausalLM", "mixtral", "MixtralConfig"),
    "nemotron_h": Family("NemotronHForCausalLM", "nemotron_h", "NemotronHConfig"),
    "phi3": Family("Phi3ForCausalLM", "phi3", "Phi3Config"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", "Qwen2Config"),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", "Qwen3Config"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", "qwen3_5", "Qwen35MoeConfig"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", "qwen3_5", "Qwen35Config"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3", "Qwen3MoeConfig", "forward_moe"),
    "qwen3_next": Family("Qwen3NextForCausalLM", "qwen3_5", "Qwen3NextConfig"),
    "qwen3_vl_moe_text": Family("Qwen3VLMoeTextModel", "qwen3_vl", "Qwen3VlMoeConfig", "forward_moe"),
    "qwen3_vl_text": Family("Qwen3VLTextModel", "qwen3_vl", "Qwen3VlConfig"),
    "roberta": Family("RobertaModel", "bert", "RobertaConfig"),
    "seed_oss": Family("SeedOssForCausalLM", "llama_like", "SeedOssConfig"),
    "smollm3": Family("SmolLM3ForCausalLM", "llama_like", "SmolLm3Config"),
    "xlm-roberta": Family("XLMRobertaModel", "bert", "XlmRobertaConfig"),
}
# Multimodal models, of which only the text model runs. By `model_type`.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", unread=("final_logit_softcapping",)),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
}
MODEL_TYPES = {model_type: family.name for model_type, family in FAMILIES.items()}


@hookimpl
def fuseplane_architecture(name: str) -> Architecture | None:
    if (family := next((one for one in FAMILIES.values() if one.name == name), None)) is None:
        return None
    module = vars(import_module(f"{__name__}.{family.module}"))
    return Architecture(module[family.config], module[family.forward], module.get("STACKING", Stacking()))
