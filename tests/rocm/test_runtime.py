"""The path that a card takes, on fake `cuda` tensors: no host tensor strays into a step."""

from unittest.mock import patch

import pytest
import torch
from gpu.fake_card import fake_card
from gpu.test_runtime import SMALL, generate, watching
from rocm.libraries import Library

import fuseplane_cuda_sm90
from fuseplane import LLM
from fuseplane.backend import Unavailable
from fuseplane_gpu import installed
from fuseplane_gpu.backend import GIB, Card
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_rocm_aiter import BACKEND
from support.plans import write_config

LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 8}
ON_THE_HOST = {"per_tensor_k_scale", "per_tensor_v_scale"}  # as AITER wants them
# The stand-ins that read values give way to their results' shapes.
SHAPES = {
    **dict.fromkeys(("unified_attention", "paged_attention_v1", "mla_decode_fwd"), lambda *_: None),
    "fused_qk_norm_rope_cache_pts_quant_shuffle": lambda *_: None,
    "fused_qk_rope_reshape_and_cache": lambda query, *_: [query.clone()],
    "fused_qk_rope_cat_and_cache_mla": lambda latent, rope, *_: [torch.cat((latent, rope), dim=2)],
    "fused_moe": lambda x, *_: x.clone(),
}


def on_the_card(results):
    def call(*args, **keywords):
        given = [*args, *(arg for name, arg in keywords.items() if name not in ON_THE_HOST)]
        assert {arg.device.type for arg in given if isinstance(arg, torch.Tensor)} == {"cuda"}
        return results(*args)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "changes", "settings", "calls"),
    [
        ("Qwen3", "fp8_static", {"head_dim": 64}, {"kv_cache_dtype": "fp8"}, {"unified_attention", "gemm_a8w8_CK"}),
        ("Llama", "16", {"head_dim": 64}, {"attention_backend": "ROCM_ATTN"}, {"paged_attention_v1"}),
        (
            "DeepseekV3",
            "16",
            LATENT | {"first_k_dense_replace": 0},
            {"kv_cache_memory_bytes": GIB},
            {"mla_decode_fwd", "fused_moe"},
        ),
    ],
    ids=["unified", "paged", "latent"],
)
def test_a_rocm_step_stays_on_the_card(tmp_path, family, scheme, changes, settings, calls):
    model = write_config(tmp_path, family, scheme, num_hidden_layers=1, **changes)
    library = Library("gfx942", {name: on_the_card(results) for name, results in SHAPES.items()})
    with (
        fake_card() as card,
        patch.object(fuseplane_cuda_sm90.BACKEND, "_find_card", lambda: Unavailable("no NVIDIA card")),
        patch.multiple(BACKEND, _find_card=lambda: Card("a fake MI300X", "gfx942", 80 * GIB), _has_library=bool),
        patch.object(installed, "torch_build", lambda: "rocm"),
        patch.object(GpuRuntime, "library", lambda *_: library),
        watching(card),
        LLM(model, **SMALL | {"platform": "rocm", "without": []} | settings) as llm,
    ):
        assert [len(one.outputs[0].token_ids) for one in generate(llm, 3, 9)] == [2, 2]
    assert card.graphs
    assert calls <= set(library.called)
