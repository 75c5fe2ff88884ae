"""The kernels of encoders and pooling, interpreted: alone, and in an engine's captured steps."""

import pytest

from support.emulation import on_kernels
from support.encoder_kernels import assert_activations_are_right, assert_attention_is_right, assert_pooling_is_right


def test_attention(gpu_of, dtype):
    assert_attention_is_right(gpu_of("sm80"), dtype, 24, [1, 67, 3, 9])


def test_activations(gpu_of, dtype):
    assert_activations_are_right(gpu_of("sm80"), dtype)


@pytest.mark.parametrize("mode", ["first", "mean", "max"])
def test_pooling(gpu_of, dtype, mode):
    assert_pooling_is_right(gpu_of("sm80"), dtype, mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "name", "pooling_type"),
    [("cuda_sm90", "RobertaModel", "MEAN"), ("rocm_gfx942", "BertModel", "CLS"), ("cuda_sm80", "LlamaModel", "MEAN")],
)
def test_an_engine_matches_transformers(make_llm, tmp_path, platform, name, pooling_type):
    from support.pooling import assert_close, embeddings, save, texts_of

    model, texts = save(tmp_path, name, num_hidden_layers=1, num_attention_heads=1), texts_of(3, 9, 0, 11, 1)
    settings = {"max_model_len": 16, "max_num_batched_tokens": 16, "load_format": "auto", "dtype": "float32"}
    pooling = {"runner": "pooling", "pooler_config": {"pooling_type": pooling_type}, "skip_tokenizer_init": False}
    llm = make_llm(tmp_path, **on_kernels(platform, **settings, **pooling))
    assert_close(llm.embed(texts), embeddings(model, texts, pooling_type))
    assert llm.engine.core.plan.kernel_counts()["triton_pool"]
