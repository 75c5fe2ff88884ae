"""`LLM`, as scripts and notebooks use it."""

import asyncio
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fuseplane import LLM, FuseplaneError, RequestOutput, SamplingParams, TextPrompt, TokensPrompt
from support.cache import assert_idle
from support.models import llama_config, save_model
from support.requests import complete, generated_ids, greedy

PROMPTS = ["the cat", "the dog ran to the mat", "it"]


def test_a_vllm_script_runs_with_only_its_import_changed(tiny_llama):
    llm = LLM(
        model=str(tiny_llama),
        tensor_parallel_size=1,
        gpu_memory_utilization=0.9,
        max_num_seqs=4,
        max_model_len=None,
        enable_prefix_caching=True,
        trust_remote_code=False,
        dtype="half",
        swap_space=4,
    )
    outputs = llm.generate(PROMPTS, sampling_params=SamplingParams(temperature=0.8, top_p=0.95, stop=None, top_k=-1))
    assert [output.prompt for output in outputs] == PROMPTS
    assert len({output.request_id for output in outputs}) == 3
    for output in outputs:
        assert isinstance(output, RequestOutput)
        assert output.finished
        assert output.outputs[0].finished()
        assert isinstance(output.outputs[0].text, str)
        assert len(output.outputs[0].token_ids) == 16 or output.outputs[0].finish_reason == "stop"
    assert pickle.loads(pickle.dumps(outputs)) == outputs


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("the cat")
    forms = [
        "the cat",
        TextPrompt(prompt="the cat"),
        *(TokensPrompt(prompt_token_ids=kind(ids)) for kind in (list, tuple, np.array, torch.tensor)),
    ]
    expected = generated_ids(llm.generate("the cat", greedy())) * len(forms)
    assert generated_ids(llm.generate(forms, greedy())) == expected
    assert generated_ids(llm.generate(iter(forms), greedy())) == expected
    assert generated_ids([llm.generate(form, greedy())[0] for form in forms]) == expected
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_the_prompts_and_their_own_parameters(llm):
    each = [greedy(9), greedy(1), greedy(4)]
    alone = [complete(llm, prompt, params) for prompt, params in zip(PROMPTS, each, strict=True)]
    assert [output.outputs[0] for output in llm.generate(PROMPTS, each)] == alone


def test_the_callers_objects_are_left_alone(llm):
    params, ids = SamplingParams(stop=["a"], logit_bias={9: 500}), [9, 10]
    before = params.clone()
    llm.generate({"prompt_token_ids": ids}, params)[0].prompt_token_ids.append(0)
    assert (params, params.model_fields_set, ids) == (before, before.model_fields_set, [9, 10])


def test_the_progress_bar_goes_to_standard_error_unless_turned_off(llm, capsys):
    capsys.readouterr()
    llm.generate(PROMPTS, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(PROMPTS, SamplingParams(n=2))
    out, err = capsys.readouterr()
    assert not out
    assert "3/3" in err


def test_it_works_inside_an_event_loop(make_llm):
    async def cell():
        llm = make_llm()
        return complete(llm, "the cat", greedy()), await asyncio.to_thread(complete, llm, "the cat", greedy())

    assert asyncio.run(cell()) == (complete(make_llm(), "the cat", greedy()),) * 2


def test_it_works_whatever_pytorchs_modes_are(make_llm):
    expected = complete(make_llm(), "the cat", greedy())
    for settings in ({}, {"disabled_kernels": "*"}):
        with torch.inference_mode():
            llm = make_llm(**settings)
        assert complete(llm, "the cat", greedy()) == expected
        torch.set_default_dtype(torch.bfloat16)
        try:
            assert complete(make_llm(**settings), "the cat", greedy()) == expected
        finally:
            torch.set_default_dtype(torch.float32)


def test_threads_share_one_llm_and_two_llms_do_not_disturb_each_other(make_llm, tmp_path):
    other = save_model(llama_config(hidden_size=32), tmp_path, seed=1)
    with ThreadPoolExecutor(4) as pool:
        llms = [pool.submit(make_llm).result(), make_llm(other, dtype="bfloat16", block_size=8)]
        jobs = [(llm, prompt, greedy(30)) for prompt in PROMPTS * 2 for llm in llms]
        expected = [complete(*job) for job in jobs]
        assert list(pool.map(lambda job: complete(*job), jobs)) == expected
    assert expected[0] != expected[1]
    llms[0].close()
    assert complete(*jobs[1]) == expected[1]
    assert_idle(llms[1])


def test_close_then_a_new_llm(tiny_llama):
    with LLM(tiny_llama) as first:
        expected = complete(first, "the cat", greedy())
    first.close()
    with pytest.raises(FuseplaneError, match="closed"):
        first.generate("the cat")
    with LLM(tiny_llama) as second:
        assert complete(second, "the cat", greedy()) == expected
    assert not multiprocessing.active_children()
