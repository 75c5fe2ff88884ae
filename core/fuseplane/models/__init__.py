"""The built-in architectures, by the name in a checkpoint's `architectures`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuseplane.compiler.graph import Value
from fuseplane.loading.stacked import Stacking
from fuseplane.models import deepseek, foreign, gpt_oss, llama, qwen2, qwen3
from fuseplane.models.config import ModelConfig
from fuseplane.models.scope import Scope


@dataclass(frozen=True)
class Architecture:
    config: type[ModelConfig]
    forward: Callable[[Scope, Any], Value]  # takes that config, and returns float32 logits
    stacking: Stacking = field(default_factory=Stacking)  # of experts, in a checkpoint that stacks them
    is_traced: bool = True  # if not, its graph is one op that runs eagerly


ARCHITECTURES = {
    "DeepseekV2ForCausalLM": Architecture(deepseek.DeepseekV2Config, deepseek.forward),
    "DeepseekV3ForCausalLM": Architecture(deepseek.DeepseekV3Config, deepseek.forward),
    "GptOssForCausalLM": Architecture(gpt_oss.GptOssConfig, gpt_oss.forward, gpt_oss.STACKING),
    "LlamaForCausalLM": Architecture(llama.LlamaConfig, llama.forward),
    "MistralForCausalLM": Architecture(llama.MistralConfig, llama.forward),
    "Qwen2ForCausalLM": Architecture(qwen2.Qwen2Config, qwen2.forward),
    "Qwen3ForCausalLM": Architecture(qwen3.Qwen3Config, qwen3.forward),
    "Qwen3MoeForCausalLM": Architecture(qwen3.Qwen3MoeConfig, qwen3.forward_moe),
}
FOREIGN = Architecture(foreign.ForeignConfig, foreign.forward, is_traced=False)
