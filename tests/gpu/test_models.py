"""Whole models, through the real plans and adapters with the kernels interpreted, against the emulated plans."""

from dataclasses import replace
from pathlib import Path

import pytest
from gpu.cards import Card

from fuseplane.engine.rank import Rank
from fuseplane.errors import PlatformError
from fuseplane_gpu import package, triton_kernels
from fuseplane_gpu.backend import GpuBackend
from support.logits import engine_logits, random_ids
from support.plans import ON_RANDOM_WEIGHTS, write_config

CHECKPOINTS = Path(__file__).parents[1] / "formats" / "fixtures"
# What is left to PyTorch: moving values, the residual sum, routing, sampling, and MLA's product on the query.
PLAIN = {"add", "split", "split_heads", "concat", "take_rows", "route", "sample", "head_linear"}
METHODS = {"linear", "quantized_linear", "embedding", "write_kv", "attention"}  # of a packed weight, or of the cache
# Of the logits' spread. Experts and quantised activations run in float32, where rounding does not change a choice.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2}
MIXTURE = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}


@pytest.fixture
def compare(make_llm, launched, monkeypatch):
    def run(model, platform, dtype, flags=(), **settings):
        settings |= {"platform": platform, "dtype": dtype, "without": ["aiter" if "rocm" in platform else "flashinfer"]}
        ids, calls = random_ids(6, vocab_size=32), []
        expected = engine_logits(make_llm(model, emulate=True, optimization_level=0, **settings), ids, num_decoded=1)
        assert not launched

        def on_the_host(backend, target, options):
            return replace(target.example, torch_device="cpu", options=options)

        def eagerly(rank, program):
            calls.extend(program.calls)
            return program.run_eagerly

        monkeypatch.setattr(GpuBackend, "_probe", on_the_host)
        monkeypatch.setattr(Rank, "_replay", eagerly)
        llm = make_llm(
            model, compilation_config={"custom_ops": ["all"], "pass_config": dict.fromkeys(flags, True)}, **settings
        )
        assert (engine_logits(llm, ids, num_decoded=1) - expected).abs().max() < TOLERANCES[dtype] * expected.std()
        assert set(flags) <= {site.fusion for site in llm.engine.plan.ranges[0].sites if site.outcome == "fused"}
        assert {call.site.op for call in calls if call.kernel not in triton_kernels.MODULES} <= PLAIN | METHODS
        assert {call.site.linear_kernel for call in calls} <= {None, *triton_kernels.MODULES}
        assert {"norm_kernel", "attention_kernel"} <= set(launched)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "changes", "platform", "dtype", "flags"),
    [
        ("Llama", "fp8_static", {}, "rocm_gfx942", "float32", ["fuse_attn_quant", "fuse_norm_quant"]),
        ("Llama", "fp8_group", {}, "cuda_sm90", "float32", ["fuse_norm_quant", "fuse_act_quant"]),
        ("Llama", "16", {}, "rocm_gfx950", "float16", ["fuse_rope_kvcache"]),
        ("Qwen3", "16", {}, "cuda_sm89", "float16", ["enable_qk_norm_rope_fusion"]),
        ("DeepseekV3", "16", {}, "rocm_gfx950", "float16", ["fuse_rope_kvcache_cat_mla"]),
        ("DeepseekV3", "fp8_group", MIXTURE, "cuda_sm100", "float32", ["fuse_attn_quant"]),
    ],
)
def test_fused_plans(compare, tmp_path, family, scheme, changes, platform, dtype, flags):
    compare(write_config(tmp_path, family, scheme, **changes), platform, dtype, flags, **ON_RANDOM_WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-act-order", "ct-int8-static", "ct-nvfp4-moe", "mxfp4"])
def test_checkpoints(compare, name):
    compare(CHECKPOINTS / name, "cuda_sm80", "float32", skip_tokenizer_init=True, num_gpu_blocks_override=40)


def test_without_triton_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(package, "find_spec", lambda _: None)
    kernel = Card("sm90", "cpu", []).linear_kernel("torch_linear")
    with pytest.raises(PlatformError, match=r"torch_linear needs Triton; install fuseplane\[cuda\]"):
        kernel.pack(None, [], None)
