"""generation_config.json, against transformers' `generate` on the same folder."""

import pytest
import torch

from fuseplane import SamplingParams
from fuseplane.errors import CheckpointError
from support.logits import SMALL, load_reference, random_ids
from support.models import copy_model, edit_json
from support.requests import complete, tokens

IDS = random_ids(9)
GREEDY = {"do_sample": False, "max_new_tokens": 12}


def generated(model):
    return model.generate(torch.tensor([IDS]))[0, len(IDS) :].tolist()


@pytest.fixture(scope="module")
def usual(tiny_llama, tmp_path_factory):
    """The greedy continuation, which each setting below must change."""
    folder = copy_model(tiny_llama, tmp_path_factory.mktemp("greedy") / "model", generation_config=GREEDY)
    return generated(load_reference(folder))


SETTINGS = {
    "suppress_tokens": lambda usual: {"suppress_tokens": usual[2:5]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:3]},
    "a bad token": lambda usual: {"bad_words_ids": [usual[1:2]]},
    "a bad word": lambda usual: {"bad_words_ids": [usual[2:5]]},
    "a bad word that the prompt begins": lambda usual: {"bad_words_ids": [IDS[-2:] + usual[:1]]},
    "sequence_bias": lambda usual: {"sequence_bias": [[usual[1:2], -20.0]]},
    "eos_token_id": lambda usual: {"eos_token_id": usual[3]},
    "min_new_tokens": lambda usual: {"eos_token_id": usual[3], "min_new_tokens": 6},
    "repetition_penalty": lambda usual: {"repetition_penalty": 0.3},
    "max_new_tokens": lambda usual: {"max_new_tokens": 20},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_transformers_tokens(make_llm, tiny_llama, tmp_path, usual, name):
    folder = copy_model(tiny_llama, tmp_path / "model", generation_config=GREEDY | SETTINGS[name](usual))
    expected = generated(load_reference(folder))
    assert expected != usual
    assert complete(make_llm(folder, **SMALL), tokens(IDS), SamplingParams()).token_ids == expected


def test_suppression_holds_for_draft_tokens(make_llm, tiny_llama, tmp_path, usual):
    rules = {"suppress_tokens": usual[5:6], "bad_words_ids": [usual[1:3]]}
    folder = copy_model(tiny_llama, tmp_path / "model", generation_config=GREEDY | rules)
    llm = make_llm(folder, speculative_config={"model": str(tiny_llama), "num_speculative_tokens": 3}, **SMALL)
    assert complete(llm, tokens(IDS), SamplingParams()).token_ids == generated(load_reference(folder))


def test_a_request_may_sample_and_its_bias_frees_no_suppressed_token(make_llm, tiny_llama, tmp_path, usual):
    values = GREEDY | {"temperature": 0.7, "suppress_tokens": [99]}
    llm = make_llm(copy_model(tiny_llama, tmp_path / "model", generation_config=values), **SMALL)
    assert complete(llm, tokens(IDS), SamplingParams()).token_ids == usual
    sampled = complete(llm, tokens(IDS), SamplingParams(temperature=1, seed=0, logit_bias={99: 100})).token_ids
    assert sampled != usual and 99 not in sampled


def test_stop_strings(make_llm, tiny_llama, tmp_path):
    folder = copy_model(tiny_llama, tmp_path / "model", generation_config={"stop_strings": ["zz"]})
    llm = make_llm(folder, num_gpu_blocks_override=32)
    output = complete(llm, "the", SamplingParams(logit_bias={llm.get_tokenizer().encode("z")[-1]: 100}))
    assert (output.stop_reason, len(output.token_ids)) == ("zz", 2)


def test_an_older_model_has_its_settings_in_config_json(make_llm, tiny_llama, tmp_path, usual):
    folder = copy_model(tiny_llama, tmp_path / "model", config=GREEDY)
    (folder / "generation_config.json").unlink()
    assert complete(make_llm(folder, **SMALL), tokens(IDS), SamplingParams()).token_ids == usual


def test_what_is_lacking_is_refused_unless_it_changes_nothing(make_llm, tiny_llama, tmp_path):
    harmless = {"num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": None, "typical_p": 1.0}
    folder = copy_model(tiny_llama, tmp_path / "model", generation_config=harmless | {"length_penalty": 2.0})
    assert not make_llm(folder, **SMALL).engine.model.sampling_defaults
    edit_json(folder / "generation_config.json", num_beams=4, no_repeat_ngram_size=3)
    with pytest.raises(CheckpointError, match=r"num_beams=4, no_repeat_ngram_size=3.*generation_config=vllm"):
        make_llm(folder, **SMALL)
    assert not make_llm(folder, generation_config="vllm", **SMALL).engine.model.sampling_defaults
