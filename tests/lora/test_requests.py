"""Requests with adapters: what they share, how they wait, and what is refused."""

import gc
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseplane import LLM, BeamSearchParams, LoRARequest
from fuseplane.errors import CheckpointError, RequestError, SettingsError
from support.adapters import save_adapter
from support.cache import assert_idle
from support.draft_heads import eagle3
from support.families import family_config
from support.logits import SMALL, random_ids
from support.models import copy_model, llama_config, save_model
from support.requests import generated_ids, greedy, tokens

PROMPT = tokens(random_ids(40))
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def one_slot(tiny_llama):
    with LLM(tiny_llama, enable_lora=True, **SMALL) as llm:
        yield llm


def add(llm, request, params, prompt=PROMPT, priority=0):
    inputs = llm.engine.inputs
    llm.engine.add(made := inputs.make_request(prompt, params, lora=inputs.lora_for(request), priority=priority))
    return made


def answer(llm, request, params=None):
    return llm.generate(PROMPT, params or greedy(), lora_request=request, use_tqdm=False)[0]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_only_the_same_weights_under_the_same_name_share_blocks_and_snapshots(make_llm, tmp_path, family):
    base = save_model(family_config(family), tmp_path / "base")
    llm, folder = make_llm(base, enable_lora=True, **SMALL), tmp_path / "a"
    request = save_adapter(base, folder).request
    outputs = [answer(llm, one) for one in (None, request, LoRARequest("other", 1, folder), request, None)]
    save_adapter(base, folder, seed=1)
    outputs += [answer(llm, request), answer(llm, request)]
    assert [one.num_cached_tokens for one in outputs] == [0, 0, 0, 32, 32, 0, 32]
    ids = generated_ids(outputs)
    assert ids[0] == ids[4] != ids[1] == ids[2] == ids[3] != ids[5] == ids[6]


def test_a_stream_of_requests_for_one_adapter_starves_no_other(one_slot, adapters):
    busy, other = adapters[0].request, adapters[1].request
    add(one_slot, busy, greedy(6))
    one_slot.engine.step()
    waiter, base = add(one_slot, other, greedy(2)), add(one_slot, None, greedy(2))
    for step in range(10):
        add(one_slot, busy, greedy(6))
        one_slot.engine.step()
        assert base.finished == (step > 0) and (step > 4 or one_slot.get_stats().num_waiting == step + 2)
    assert waiter.finished
    one_slot.reset_prefix_cache()


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_random_arrivals_aborts_and_preemption_change_no_answer(make_llm, one_slot, adapters, mode):
    tight = {"num_gpu_blocks_override": 7, "max_num_batched_tokens": 30, "scheduling_policy": "priority"}
    llm, chance = make_llm(enable_lora=True, max_loras=2, preemption_mode=mode, **tight), random.Random(0)
    choices, started = [None, *(one.request for one in adapters)], []
    expected = [answer(one_slot, one, greedy(12)).outputs[0].token_ids for one in choices]
    while len(started) < 60 or llm.engine.has_work:
        if len(started) < 60 and chance.random() < 0.3:
            index, params = chance.randrange(4), greedy(12, n=chance.choice([1, 1, 3]))
            started.append((index, add(llm, choices[index], params, priority=chance.randrange(2))))
        if started and chance.random() < 0.05:
            llm.engine.abort(chance.choice(started[-8:])[1])
        llm.engine.step()
    for index, request in started:
        for one in request.completions:
            assert one.token_ids == expected[index][: len(one.token_ids) if one.finish_reason == "abort" else None]
    assert llm.get_stats().preemptions
    assert_idle(llm)


@pytest.mark.slow
def test_each_replica_loads_what_it_is_asked_for(make_llm, one_slot, adapters):
    llm, requests = make_llm(enable_lora=True, data_parallel_size=2, **SMALL), [one.request for one in adapters] * 2
    outputs = llm.generate([PROMPT] * 6, greedy(), lora_request=requests, use_tqdm=False)
    assert generated_ids(outputs) == generated_ids(answer(one_slot, one) for one in requests)


def test_quantize_does_not_drop_an_adapter(command, adapters, tmp_path):
    assert "is an adapter" in command("quantize", adapters[0].folder, tmp_path / "out").err


def test_beam_searches_take_turns_in_one_slot(make_llm, one_slot, adapters):
    def best(outputs):
        return [[beam.tokens for beam in one.sequences] for one in outputs]

    params = BeamSearchParams(beam_width=2, max_tokens=4)
    actual = one_slot.beam_search([PROMPT] * 2, params, lora_request=[one.request for one in adapters[:2]])
    assert best(actual) == [best(make_llm(one.folder).beam_search(PROMPT, params))[0] for one in adapters[:2]]


@pytest.mark.parametrize("method", ["ngram", "draft model", "eagle3"])
def test_speculation_changes_no_answer(make_llm, tiny_llama, tmp_path, method):
    head = eagle3("llama", tmp_path / "head") if method == "eagle3" else None
    base = head.model if head else tiny_llama
    config = head.config if head else {"method": "ngram"} if method == "ngram" else {"model": str(base)}
    requests = [save_adapter(base, tmp_path / "adapter").request, None]
    params, outputs = greedy(30, logit_bias=dict.fromkeys(range(20, 23), 9.0)), []
    for given in (None, config | {"num_speculative_tokens": 2, "disable_by_batch_size": 10**6}):
        llm = make_llm(base, enable_lora=True, speculative_config=given, **SMALL)
        outputs.append(generated_ids(llm.generate([PROMPT] * 2, params, lora_request=requests, use_tqdm=False)))
    assert outputs[0] == outputs[1] and outputs[0][0] != outputs[0][1] and llm.get_stats().accepted_tokens


def test_a_copy_lasts_as_long_as_its_requests_and_a_lost_one_fails_only_them(make_llm, one_slot, adapters, tmp_path):
    llm = make_llm(enable_lora=True, max_cpu_loras=1, **SMALL)
    folder = shutil.copytree(adapters[0].folder, tmp_path / "gone")
    kept, lost = add(llm, LoRARequest("gone", 1, folder), greedy()), add(llm, adapters[1].request, greedy(n=2))
    shutil.rmtree(folder)
    Path(lost.new.lora.path).unlink()
    while llm.engine.has_work:
        llm.engine.step()
    assert kept.completions[0].token_ids == answer(one_slot, adapters[0].request).outputs[0].token_ids
    assert ["cannot be read" in str(one.error) for one in lost.completions] == [True, True]
    assert answer(llm, adapters[1].request).outputs[0].finish_reason == "length"
    copy = Path(kept.new.lora.path)
    del kept
    gc.collect()
    assert not copy.exists()


def test_slots_are_in_the_memory_plan_and_off_there_are_none(make_llm):
    off, two, five = (make_llm(enable_lora=bool(count), max_loras=count or 9).engine.core for count in (0, 2, 5))
    tables = five.runner._staging.write_lora.__self__._tables.values()
    held = sum(tensor.nbytes for kinds in tables for tensor in kinds.values())
    assert [one.memory.weight_bytes - off.memory.weight_bytes for one in (two, five)] == [held * 2 // 5, held]
    assert "cpu_lora" not in off.plan.kernel_counts() and len(five.runner.replay.segments) == 1


def edit_tensors(change):
    def edit(folder):
        tensors = {name: one.clone() for name, one in load_file(folder / WEIGHTS).items()}
        save_file(change(tensors), folder / WEIGHTS)

    return edit


FAULTS = {
    "sets use_dora": {"use_dora": True},
    "sets lora_bias": {"lora_bias": True},
    "sets alora_invocation_tokens": {"alora_invocation_tokens": [3]},
    "sets target_parameters": {"target_parameters": ["mlp.experts.down_proj"]},
    "sets a_later_feature": {"a_later_feature": 1},
    "peft_type=IA3": {"peft_type": "IA3"},
    "init_lora_weights=pissa": {"init_lora_weights": "pissa"},
    "no two matrices of rank 5": {"r": 5},
    "rank_pattern.* is invalid": {"rank_pattern": {"(": 4}},
    f"has no {WEIGHTS}": lambda folder: (folder / WEIGHTS).unlink(),
    "truncated or damaged": lambda folder: (folder / WEIGHTS).write_bytes(b"cut"),
    "not finite": edit_tensors(lambda tensors: {name: one * torch.nan for name, one in tensors.items()}),
    "adapts no module": edit_tensors(lambda _: {}),
    "layers.7.mlp.up_proj.* lacks": edit_tensors(lambda old: {name.replace(".1.", ".7."): old[name] for name in old}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_honoured_is_refused_by_name(one_slot, adapters, tmp_path, message):
    fault = FAULTS[message]
    folder = copy_model(adapters[2].folder, tmp_path / "bad", adapter_config={} if callable(fault) else fault)
    if callable(fault):
        fault(folder)
    with pytest.raises(RequestError, match=message):
        answer(one_slot, LoRARequest("bad", 1, folder))
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


def test_an_adapter_that_does_not_suit_the_engine_is_refused(make_llm, one_slot, tiny_llama, adapters, tmp_path):
    def refused(llm, base, message, **config):
        with pytest.raises(RequestError, match=message):
            answer(llm, save_adapter(base, tmp_path / message[:5], **config).request)

    refused(one_slot, save_model(llama_config(intermediate_size=32), tmp_path / "narrow"), "which this model has as")
    twin = save_model(llama_config(), tmp_path / "twin", seed=1)
    refused(one_slot, twin, "its own lm_head.weight", target_modules=["lm_head"])
    refused(one_slot, tiny_llama, "has its own model.norm.weight", modules_to_save=["model.norm"])
    refused(one_slot, tiny_llama, "raise max_lora_rank", r=17)
    refused(make_llm(), tiny_llama, "set enable_lora")
    narrowed = make_llm(enable_lora=True, lora_target_modules="up_proj")
    refused(narrowed, tiny_llama, "add q_proj to lora_target_modules", target_modules=["q_proj"])
    assert generated_ids([answer(narrowed, adapters[2].request)]) == generated_ids(
        [answer(one_slot, adapters[2].request)]
    )
    latent = save_model(family_config("deepseek_v3"), tmp_path / "latent")
    refused(make_llm(latent, enable_lora=True), latent, "kv_b_proj, which cannot differ", target_modules=["kv_b_proj"])
    with pytest.raises(SettingsError, match="did you mean q_proj"):
        make_llm(enable_lora=True, lora_target_modules="qproj")
    awq = {"base_model_name_or_path": str(Path(__file__).parents[1] / "formats/fixtures/awq")}
    with pytest.raises(CheckpointError, match="cannot be merged into a quantised checkpoint"):
        make_llm(copy_model(adapters[2].folder, tmp_path / "quantised", adapter_config=awq))
