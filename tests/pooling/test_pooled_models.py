"""Encoders and pooled decoders against transformers, which runs each text alone."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseplane.errors import CheckpointError, NonFiniteLogitsError, RequestError, SettingsError
from support.adapters import save_adapter
from support.models import copy_model, edit_json
from support.pooling import TEXTS, add_modules, assert_close, data, embeddings, run, save, texts_of

DECODER = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 1}
MEAN = ("Pooling", {"pooling_mode": "mean"})
DENSE = {"in_features": 48, "out_features": 8}


@pytest.mark.parametrize(
    ("name", "changes", "pooling_type"),
    [
        ("BertModel", {}, None),
        ("BertForMaskedLM", {"hidden_act": "gelu_new"}, "MEAN"),
        ("RobertaModel", {"type_vocab_size": 1, "hidden_act": "relu"}, "MAX"),
        ("XLMRobertaForMaskedLM", {"num_attention_heads": 1}, "LAST"),
    ],
)
def test_an_encoder_matches_transformers_in_any_batch(make_llm, tmp_path, name, changes, pooling_type):
    model = save(tmp_path, name, **changes)
    llm = make_llm(tmp_path, pooler_config={"pooling_type": pooling_type}, max_num_batched_tokens=256)
    together = llm.embed(TEXTS)
    assert_close(together, embeddings(model, TEXTS, pooling_type or "CLS"))
    assert data(together).equal(data([llm.embed(text)[0] for text in TEXTS]))
    core = llm.engine.core
    assert core.memory.cache_bytes == 0 and "reference" not in core.plan.kernel_counts()


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"disabled_kernels": ["cpu_*"]}, 2e-5),
        ({"enforce_eager": True, "enable_prefix_caching": True, "max_num_seqs": 2}, 2e-5),
        ({"dtype": "bfloat16"}, 2e-2),
        ({"quantization": "fp8"}, 5e-2),
        pytest.param({"tensor_parallel_size": 2}, 2e-5, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, 2e-5, marks=pytest.mark.slow),
        pytest.param({"data_parallel_size": 2}, 2e-5, marks=pytest.mark.slow),
    ],
)
def test_settings_keep_the_embeddings(make_llm, bert, settings, tolerance):
    assert_close(make_llm(bert[0], **settings).embed(TEXTS), embeddings(bert[1], TEXTS, "MEAN"), tolerance)


@pytest.mark.parametrize(
    ("name", "changes", "activation"),
    [
        ("Bert", {"num_labels": 1}, torch.sigmoid),
        ("Bert", {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, torch.clone),
        ("XLMRoberta", {"num_labels": 3, "type_vocab_size": 1}, lambda logits: logits.softmax(-1)),
        ("Roberta", {"problem_type": "multi_label_classification"}, torch.sigmoid),
        ("Qwen3", DECODER | {"num_labels": 1}, torch.sigmoid),
    ],
)
def test_a_classifier_matches_transformers(make_llm, tmp_path, name, changes, activation):
    model, llm = save(tmp_path, f"{name}ForSequenceClassification", **changes), make_llm(tmp_path)
    logits = torch.stack([run(model, text) for text in TEXTS])
    assert_close(llm.classify(TEXTS), activation(logits))
    assert_close(llm.classify(TEXTS, use_activation=False), logits)
    if model.config.num_labels == 1:
        assert_close(llm.score(TEXTS[0], TEXTS), activation(torch.stack([run(model, TEXTS[0], one) for one in TEXTS])))
    else:
        with pytest.raises(RequestError, match="cannot score pairs of texts; use classify"):
            llm.score("w1", "w2")


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN", "MAX", "CLS"])
def test_a_decoder_pools_through_chunks_prefix_hits_and_preemption(make_llm, tmp_path, pooling_type):
    model = save(tmp_path, "Qwen3ForCausalLM", **DECODER)
    settings = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 14, "scheduling_policy": "priority"}
    settings["preemption_mode"] = "swap" if pooling_type == "MAX" else "recompute"
    llm = make_llm(tmp_path, runner="pooling", pooler_config={"pooling_type": pooling_type}, **settings)
    texts = [*TEXTS, *texts_of(170, seed=1), *(f"{TEXTS[6]} {ending}" for ending in texts_of(3, 20, 9))]
    expected = embeddings(model, texts, pooling_type)
    outputs = llm.embed(texts)
    assert_close(outputs, expected)
    assert outputs[-1].num_cached_tokens >= 48

    llm.reset_prefix_cache()
    engine, pooler = llm.engine, llm.engine.inputs.pooler("embed")
    jobs = [pooler.job([texts[index]], None, {"priority": priority}) for index, priority in ((2, 1), (7, 0))]
    for job in jobs:
        engine.add(job.requests[0])
        for _ in range(3):
            engine.step()
    while engine.has_work:
        engine.step()
    assert llm.get_stats().preemptions
    assert_close([job.outputs()[0] for job in jobs], expected[[2, 7]])


def test_a_bare_decoder_in_a_folder_of_sentence_transformers_needs_no_flag(make_llm, tmp_path):
    model = save(tmp_path, "Qwen3Model", **DECODER)
    add_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True, "include_prompt": False}), ("Normalize", {}))
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[44], min_new_tokens=3)
    assert_close(make_llm(tmp_path).embed(TEXTS), embeddings(model, TEXTS, "LAST"))


def test_a_folders_modules_prompts_length_and_case_are_honoured(make_llm, tmp_path):
    model, torch_seed = save(tmp_path, "BertModel"), torch.Generator().manual_seed(0)
    first, bias, second = (torch.randn(shape, generator=torch_seed) / 8 for shape in ((20, 96), (20,), (8, 20)))
    add_modules(
        tmp_path,
        ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}),
        ("Dense", {"out_features": 20}, {"linear.weight": first, "linear.bias": bias}),
        ("Dense", DENSE | {"bias": False, "activation_function": "torch.nn.Identity"}, {"linear.weight": second}),
        do_lower_case=True,
        prompts={"query": "QUERY ", "none": ""},
        default_prompt_name="query",
    )
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=160)
    llm = make_llm(tmp_path)
    assert llm.engine.model.max_context == 160
    for name, prefix in ((None, "query "), ("none", "")):
        parts = [embeddings(model, [prefix + text for text in TEXTS], kind, False) for kind in ("MAX", "MEAN")]
        expected = (torch.cat(parts, 1) @ first.T + bias).tanh() @ second.T
        assert_close(llm.embed([text.upper() for text in TEXTS], prompt_name=name), expected)


@pytest.mark.parametrize(
    ("name", "changes"), [("RobertaModel", {}), ("BertForSequenceClassification", {}), ("Qwen3Model", DECODER)]
)
def test_an_adapter_is_merged_or_chosen(make_llm, tmp_path, name, changes):
    model, settings = save(base := tmp_path / "base", name, **changes), {"runner": "pooling"}
    plain, model.name_or_path = make_llm(base, **settings).encode(TEXTS), str(base)
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=".*[.](query|q_proj|position_embeddings)")
    adapter.reference.merge_and_unload().save_pretrained(copy_model(base, tmp_path / "merged"))
    expected = data(make_llm(tmp_path / "merged", **settings).encode(TEXTS))
    assert not torch.allclose(expected, data(plain), atol=1e-3)
    assert_close(make_llm(adapter.folder, **settings).encode(TEXTS), expected)
    llm = make_llm(base, enable_lora=True, **settings)
    assert_close(llm.encode(TEXTS, lora_request=adapter.request), expected)
    assert_close(llm.encode(TEXTS), data(plain))


def test_explain_takes_an_encoder(command, bert):
    result = command("explain", bert[0], "--platform", "cuda_sm90")
    assert result.status == 0 and "triton_encoder_attention" in result.out and "keeps no cache." in result.out


def test_the_oldest_names_of_a_norm_are_read(make_llm, bert, tmp_path):
    path = copy_model(bert[0], tmp_path / "old") / "model.safetensors"
    tensors = load_file(path).items()
    save_file({n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors}, path)
    assert_close(make_llm(path.parent).embed(TEXTS), embeddings(bert[1], TEXTS, "MEAN"))


def test_a_text_that_gives_nan_fails_alone(make_llm, bert, tmp_path):
    path = copy_model(bert[0], tmp_path / "nan") / "model.safetensors"
    tensors = load_file(path)
    tensors["embeddings.word_embeddings.weight"][4] = torch.nan
    save_file(tensors, path)
    engine = make_llm(path.parent).engine
    good, bad = (engine.inputs.pooler("embed").job([texts], None, {}) for texts in (TEXTS, "w1 query"))
    for request in (*good.requests[:2], *bad.requests, *good.requests[2:]):
        engine.add(request)
    while engine.has_work:
        engine.step()
    assert_close(good.outputs(), embeddings(bert[1], TEXTS, "MEAN"))
    with pytest.raises(NonFiniteLogitsError):
        bad.outputs()


@pytest.mark.parametrize(
    ("modules", "own", "cause"),
    [
        ([MEAN, ("LayerNorm", {})], {}, "modules Transformer, Pooling, LayerNorm"),
        ([MEAN, ("Normalize", {}), ("Dense", DENSE)], {}, "in that order"),
        ([("Pooling", {"pooling_mode_weightedmean_tokens": True})], {}, "pooling weightedmean"),
        ([MEAN, ("Dense", DENSE | {"activation_function": "torch.nn.SiLU"})], {}, "activation torch.nn.SiLU"),
        ([MEAN, ("Dense", DENSE | {"use_residual": True})], {}, "use_residual"),
        ([MEAN, ("Dense", {"out_features": "many"})], {}, "2_Dense/config.json, out_features"),
        ([MEAN, ("Dense", DENSE)], {}, "2_Dense has neither model.safetensors"),
        ([MEAN], {"default_prompt_name": "gone"}, "lacks its default prompt"),
        ([MEAN], {"modality_config": {"message": {}}}, "a chat template"),
    ],
)
def test_what_a_folder_asks_and_cannot_have_is_refused_by_name(make_llm, bert, tmp_path, modules, own, cause):
    add_modules(folder := copy_model(bert[0], tmp_path / "copy"), *modules, **own)
    with pytest.raises(CheckpointError, match=cause):
        make_llm(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"runner": "generate"}, "is an encoder"),
        ({"task": "reward"}, "task='reward' is not supported"),
        ({"convert": "classify"}, "lacks the tensor classifier"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type='ALL' is invalid"),
        ({"pooler_config": {"dimensions": 49}}, "choose 48 or fewer"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "split long texts"),
        ({"speculative_config": {"method": "ngram"}}, "no text to speculate on"),
        ({"max_num_batched_tokens": 100}, "must hold a whole prompt"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type='relative_key'"),
        ({"hf_overrides": {"model_type": "mpnet", "architectures": ["MPNetModel"]}}, "BERT, RoBERTa and XLM-R"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(make_llm, bert, settings, cause):
    with pytest.raises((SettingsError, CheckpointError), match=cause):
        make_llm(bert[0], **settings)
