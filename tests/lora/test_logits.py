"""Adapters give PEFT's logits, whether they are merged or share a batch."""

import shutil
import threading
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fuseplane import ops
from fuseplane.loading import weight_cache
from fuseplane.loading.sources import projections
from support.adapters import save_adapter
from support.families import family_config
from support.logits import (
    SMALL,
    assert_logits_close,
    assert_rows_match,
    engine_logits,
    mean_kl,
    random_ids,
    recorded_logits,
    transformers_logits,
)
from support.models import TINY_VOCABULARY, edit_json, lively_model, llama_config, save_model
from support.requests import generated_ids, greedy, tokens

slow, on_sm90 = pytest.mark.slow, pytest.mark.job("cuda_sm90")
IDS = random_ids(12)
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"
ON_KERNELS = {
    "platform": "cuda_sm90",
    "emulate": "kernels",
    "without": ["flashinfer"],
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
}


def rows_in_one_call(llm, requests, length=12, vocab_size=200):
    """For each request, the rows of logits of a prompt of its own."""
    prompts = [[10 + index, *random_ids(length, index, vocab_size)] for index in range(len(requests))]
    with recorded_logits(llm) as rows:
        llm.generate(map(tokens, prompts), greedy(3, prompt_logprobs=0), lora_request=requests, use_tqdm=False)
    return [[row for row in rows if row[0][0] == prompt[0]] for prompt in prompts]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1, "max_num_batched_tokens": 9, "enforce_eager": True, "max_lora_rank": 21},
        {"disabled_kernels": ["cpu_lora"]},
        pytest.param({"tensor_parallel_size": 3}, marks=slow),
        pytest.param({"pipeline_parallel_size": 2, "async_scheduling": False}, marks=slow),
        pytest.param({"max_loras": 2, "async_scheduling": False, **ON_KERNELS}, marks=[slow, on_sm90]),
    ],
    ids=["together", "in turn", "reference", "three ranks", "two stages", "in CUDA graphs"],
)
def test_adapters_and_the_base_in_one_batch(make_llm, tiny_reference, adapters, settings):
    llm = make_llm(**SMALL | {"enable_lora": True, "max_loras": 3} | settings)
    length = 3 if "emulate" in settings else 12
    found = rows_in_one_call(llm, [*(one.request for one in adapters), None], length)
    for rows, reference in zip(found, [*(one.reference for one in adapters), tiny_reference], strict=True):
        assert_rows_match(rows, reference)
    for one in adapters:
        assert (transformers_logits(one.reference, IDS) - transformers_logits(tiny_reference, IDS)).abs().max() > 0.1


@slow
@on_sm90
def test_a_slot_changes_hands_while_a_gpu_runs_ahead(make_llm, adapters):
    requests, outputs = [adapters[0].request, None, adapters[1].request], []
    for settings in ({}, ON_KERNELS):
        llm, params = make_llm(enable_lora=True, **SMALL, **settings), [greedy(2), greedy(5), greedy(2)]
        outputs.append(
            generated_ids(llm.generate([tokens(IDS[:3])] * 3, params, lora_request=requests, use_tqdm=False))
        )
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_an_adapter_that_is_the_model_is_merged(make_llm, adapters, ranks):
    for one in adapters[: 3 if ranks == 1 else 1]:
        llm = make_llm(one.folder, tensor_parallel_size=ranks)
        assert_logits_close(engine_logits(llm, IDS), transformers_logits(one.reference, IDS))


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "norm"], "bias": "all"},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_embedding_and_whole_tensors(make_llm, tmp_path, config):
    base = save_model(llama_config(tie_word_embeddings=True, attention_bias=True), tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", **config)
    shutil.copy(base / "config.json", adapter.folder)  # as some trainers do
    assert_logits_close(engine_logits(make_llm(adapter.folder), IDS), transformers_logits(adapter.reference, IDS))
    if "modules_to_save" not in config:
        (rows,) = rows_in_one_call(make_llm(base, enable_lora=True, **SMALL), [adapter.request])
        assert_rows_match(rows, adapter.reference)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "phi3": "all-linear",
    "qwen3_5": "all-linear",
    "lfm2": "all-linear",
    "gemma4": r".*(_proj|_projection|_gate|embed_tokens\w*|lm_head)",
    "granite": ["embed_tokens", "lm_head"],
    "qwen3_next": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "shared_expert_gate"],
    "nemotron_h": [*ATTENTION, "in_proj", "embeddings"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "gpt_oss": ATTENTION,
    "GPT2": ["c_attn", "c_fc", "c_proj"],  # on the transformers backend
}


@pytest.mark.parametrize("family", [one if one == "phi3" else pytest.param(one, marks=slow) for one in TARGETS])
def test_families(make_llm, tmp_path, family):
    sizes = TINY_VOCABULARY | {"n_embd": 64, "n_layer": 2, "n_head": 4}
    base = save_model(
        transformers.GPT2Config(**sizes) if family == "GPT2" else family_config(family), tmp_path / "base"
    )
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=TARGETS[family])
    (rows,) = rows_in_one_call(make_llm(base, enable_lora=True, **SMALL), [adapter.request])
    assert_rows_match(rows, adapter.reference)
    merged = make_llm(adapter.folder, **SMALL)
    assert_logits_close(engine_logits(merged, IDS), transformers_logits(adapter.reference, IDS))


@pytest.mark.parametrize(
    ("fixture", "ranks"), [("awq", 1), ("ct-nvfp4a16", 1), pytest.param("gptq-act-order", 2, marks=slow)]
)
def test_a_quantised_base(make_llm, tmp_path, fixture, ranks):
    """PEFT runs on the same weights, dequantised."""
    settings = SMALL | {"dtype": "float32", "enable_lora": True, "tensor_parallel_size": ranks}
    llm, dense = make_llm(FIXTURES / fixture, **settings), tmp_path / "dense"
    plain = make_llm(FIXTURES / fixture, dtype="float32", **SMALL).engine
    source, tensors = plain.model.open_weights("auto"), load_file(FIXTURES / fixture / "model.safetensors")
    for weight in (one for one in plain.core.plan.linear_weights if one.scheme):
        for (one, _), part in zip(projections(weight), source.linear(weight), strict=True):
            tensors[f"{one.name}.weight"] = ops.dequantize_weight(part, weight.scheme).contiguous()
    dense.mkdir()
    save_file(
        {name: one for name, one in tensors.items() if name.endswith((".weight", ".bias"))}, dense / "model.safetensors"
    )
    edit_json(Path(shutil.copy(FIXTURES / fixture / "config.json", dense)), quantization_config=None)
    adapter = save_adapter(dense, tmp_path / "adapter")
    (rows,) = rows_in_one_call(llm, [adapter.request], vocab_size=32)
    assert_rows_match(rows, adapter.reference)


def test_in_16_bits_it_is_as_near_as_peft_and_no_neighbour_changes_a_bit(make_llm, adapters):
    llm, first = make_llm(enable_lora=True, max_loras=3, dtype="bfloat16", **SMALL), adapters[0]
    alone, crowded = (rows_in_one_call(llm, [one.request for one in some], 60)[0] for some in ([first], adapters))
    assert all(torch.equal(logits, dict(crowded)[prefix]) for prefix, logits in alone)
    ids, logits = max(dict(alone), key=len), torch.stack([row for _, row in sorted(dict(alone).items())])
    truth, rounded = (transformers_logits(one, ids) for one in (first.reference, deepcopy(first.reference).bfloat16()))
    assert mean_kl(logits, truth) <= 1.5 * mean_kl(rounded, truth)


def test_repacked_weights_on_disk_follow_the_adapter(make_llm, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPLANE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(weight_cache, "SETTLE_SECONDS", 0)
    for seed in (0, None, 1):
        model, reference = (tiny_llama,) * 2 if seed is None else save_adapter(tiny_llama, tmp_path / "adapter", seed)
        assert_logits_close(engine_logits(make_llm(model, **SMALL), IDS), transformers_logits(reference, IDS))
        for thread in threading.enumerate():
            if thread.name == "fuseplane-weight-cache":
                thread.join()
    assert len(list((tmp_path / "cache/weights").iterdir())) == 2


@slow
@pytest.mark.parametrize("is_encoder", [True, False])
def test_embeddings(make_llm, tmp_path, is_encoder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, vocab_size=400) if is_encoder else llama_config()
    model = lively_model(config, model_class=transformers.BertModel if is_encoder else transformers.LlamaModel)
    model.save_pretrained(base := tmp_path / "base")
    targets = ["query", "value", "output.dense", "word_embeddings"] if is_encoder else "all-linear"
    adapter = save_adapter(transformers.AutoModel.from_pretrained(base), tmp_path / "adapter", target_modules=targets)
    with torch.no_grad():
        expected = adapter.reference(torch.tensor([IDS])).last_hidden_state[0, 0 if is_encoder else -1]
    if is_encoder:  # as if it had been trained under a head
        tensors = load_file(path := adapter.folder / "adapter_model.safetensors")
        save_file({name.replace(".model.", ".model.bert.", 1): one.clone() for name, one in tensors.items()}, path)
    settings = {"runner": "pooling", "skip_tokenizer_init": True}
    served, merged = make_llm(base, enable_lora=True, **settings), make_llm(adapter.folder, **settings)
    for llm, request in ((served, adapter.request), (merged, None)):
        (output,) = llm.embed(tokens(IDS), lora_request=request, use_tqdm=False)
        assert_logits_close(torch.tensor(output.outputs.embedding), expected / expected.norm(), 1e-5)
