"""Every causal model type in transformers gives transformers' logits, or is refused with the cause."""

import json

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fuseplane.errors import CheckpointError
from support.logits import SMALL, assert_rows_match, random_ids, recorded_logits, transformers_logits
from support.models import save_model
from support.requests import greedy, tokens
from support.shrinking import NUM_LAYERS, tiny_config

# By cause. These are refused as transformers configures them by default.
REFUSED_BY_DEFAULT = {
    "has indexed_attention layers": "axk2 dots3_note dots3_note_text hy_v4 kolibri1_1 qwen4 "
    "qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text",
    "has linear_attention layers": "bailing_hybrid bamba falcon_mamba granitemoehybrid jamba kimi_linear lara_mini "
    "mamba mamba2 minimax olmo_hybrid recurrent_gemma",
    "has hybrid layers": "falcon_h1 inkling2_loop_text inkling2_text inkling_text zamba zamba2 zaya",
    "has compressed_sparse_attention layers": "deepseek_v4",
    "has conv layers": "lfm3",
    "has chunked_attention layers": "llama4 llama4_text",
    "attention cannot be replaced": "bart big_bird bigbird_pegasus biogpt blenderbot blenderbot-small bloom blt cpmant "
    "falcon git gpt_neo gpt_neox_japanese marian mbart megatron-bert mpt mvp openai-gpt pegasus plbart reformer "
    "prophetnet rembert roformer rwkv stablelm trocr whisper xglm xlm xlnet xlstm",
    "not a decoder-only language model": "musicgen musicgen_melody",
    "needs transformers, since": "gemma4_assistant gemma4_unified_assistant",  # draft heads, which cannot run alone
}
# These are refused once their module has been tried.
REFUSED_WHEN_TRIED = {
    "mask of its own": "doge",
    "positions from 0": "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
    "not every layer has attention": "mllama",
    "requires the timm library": "gemma3n",
}
CAUSES = {
    model_type: cause
    for cause, listed in (REFUSED_BY_DEFAULT | REFUSED_WHEN_TRIED).items()
    for model_type in listed.split()
}
SAMPLE = ("gemma4", "doge", "roberta", "llama4_text")
SETTINGS = SMALL | {"generation_config": "vllm", "max_num_batched_tokens": 24}
pytestmark = pytest.mark.usefixtures("tiny_llama")


def check(make_llm, folder, config):
    """A whole prompt, a longer one in chunks beside it, and then decoding of both, past every window."""
    save_model(config, folder, tokenizer=False)
    config.save_pretrained(folder)  # a multimodal model's own, where only its language model was saved
    llm = make_llm(folder, **SETTINGS)
    prompts = [tokens(random_ids(length, seed=length)) for length in (11, 36)]
    with recorded_logits(llm) as rows:
        llm.generate(prompts, greedy(4, prompt_logprobs=0), use_tqdm=False)
    assert len(rows) == 11 + 36 + 2 * 3
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    spread = float(transformers_logits(reference, random_ids(8)).std())
    assert spread > 0.01
    assert_rows_match(rows, reference, 2e-4 * spread)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(one, marks=() if one in SAMPLE else pytest.mark.slow) for one in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES],
)
def test_right_or_refused(make_llm, tmp_path, model_type):
    if model_type not in CAUSES:
        return check(make_llm, tmp_path, tiny_config(model_type))
    if CAUSES[model_type] in REFUSED_WHEN_TRIED:
        tiny_config(model_type).save_pretrained(tmp_path)
    else:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "is_encoder_decoder": False}))
    with pytest.raises(CheckpointError, match=CAUSES[model_type]):
        make_llm(tmp_path, load_format="dummy", **SETTINGS)


FULL = {"layer_types": ["full_attention"] * NUM_LAYERS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama4_text", FULL | {"attn_temperature_tuning": False}),
        ("granitemoehybrid", FULL),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
    ],
)
def test_a_setting_that_runs(make_llm, tmp_path, model_type, changes):
    check(make_llm, tmp_path, tiny_config(model_type, **changes))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        pytest.param("llama4_text", FULL, "attn_temperature_tuning", marks=pytest.mark.slow),
        pytest.param("electra", {"is_decoder": False}, "not causal", marks=pytest.mark.slow),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"is_causal": False}, "is_causal"),
        pytest.param(
            "dory", {"recurrent_kv_cache_mode": "last_loop"}, "recurrent_kv_cache_mode", marks=pytest.mark.slow
        ),
    ],
)
def test_a_setting_that_is_refused(make_llm, tmp_path, model_type, changes, cause):
    tiny_config(model_type, **changes).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=cause):
        make_llm(tmp_path, load_format="dummy", **SETTINGS)
