"""The tiny Llama's logits against transformers', by every path through the engine."""

import pytest
import torch

from support.cache import assert_idle, poison_free_blocks
from support.logits import assert_logits_close, engine_logits, mean_kl, random_ids, transformers_logits
from support.models import llama_config, save_model

IDS = random_ids(150)
PATHS = {
    "default": {},
    "eager": {"enforce_eager": True},
    "references": {"disabled_kernels": "*"},
    "eager references": {"disabled_kernels": "*", "enforce_eager": True},
    "reference attention": {"disabled_kernels": "cpu_attention"},
    "reference linear": {"disabled_kernels": "cpu_linear"},
    "unfused": {"disabled_kernels": "cpu_fused_linear,cpu_rope_write_kv"},
    "reference rows": {"disabled_kernels": "cpu_fused_linear,cpu_add,cpu_rms_norm,cpu_take_rows,cpu_sample"},
    "reference rope": {"disabled_kernels": "cpu_ro*"},
}


@pytest.fixture(scope="module")
def expected(tiny_reference):
    return transformers_logits(tiny_reference, IDS)


def test_the_tiny_model_depends_on_its_whole_context(tiny_reference, expected):
    changed = transformers_logits(tiny_reference, [IDS[0] + 1, *IDS[1:]])
    assert (changed[-1] - expected[-1]).abs().max() > 1e-2


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("step_tokens", [512, 13], ids=["whole", "chunked"])
def test_prefill_and_decode(make_llm, expected, path, step_tokens):
    llm = make_llm(max_num_batched_tokens=step_tokens, num_gpu_blocks_override=40, **PATHS[path])
    poison_free_blocks(llm)
    assert_logits_close(engine_logits(llm, IDS, num_decoded=20), expected)
    assert_idle(llm)


@pytest.mark.parametrize("path", ["default", "references"])
@pytest.mark.parametrize("block_size", [8, 16, 32, 64, 256])
def test_block_sizes(make_llm, expected, path, block_size):
    llm = make_llm(block_size=block_size, max_num_batched_tokens=50, num_gpu_blocks_override=20, **PATHS[path])
    poison_free_blocks(llm)
    assert_logits_close(engine_logits(llm, IDS, num_decoded=30), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "head_dim": 40},
        {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 77},
        {"vocab_size": 391, "rms_norm_eps": 0.1},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_other_shapes_of_llama(make_llm, tmp_path, changes):
    folder = save_model(llama_config(**changes), tmp_path)
    truth = transformers_logits(folder, IDS[:50])
    for path in ("default", "eager", "references"):
        assert_logits_close(engine_logits(make_llm(folder, **PATHS[path]), IDS[:50], num_decoded=10), truth)


def test_a_long_context(make_llm, tmp_path):
    folder, ids = save_model(llama_config(max_position_embeddings=4096), tmp_path), random_ids(2100)
    llm = make_llm(folder, num_gpu_blocks_override=140)
    poison_free_blocks(llm)
    assert_logits_close(engine_logits(llm, ids, num_decoded=60), transformers_logits(folder, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_are_as_good_as_transformers(make_llm, tmp_path, dtype):
    folder = save_model(llama_config(), tmp_path, dtype=dtype)
    truth = transformers_logits(folder, IDS)
    bound = 1.5 * mean_kl(transformers_logits(folder, IDS, dtype), truth)
    for path in ("default", "eager", "references"):
        llm = make_llm(folder, **PATHS[path])
        assert llm.engine.model.dtype == dtype
        assert 0 < mean_kl(engine_logits(llm, IDS, num_decoded=50), truth) <= bound
    assert_logits_close(engine_logits(make_llm(folder, dtype="float32"), IDS), truth)
