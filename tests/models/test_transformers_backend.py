"""Models that run through transformers' own module."""

import pytest
import transformers
from safetensors.torch import load_file, save_file

from fuseplane import SamplingParams
from fuseplane.errors import CheckpointError, RequestError, SettingsError
from support.logits import (
    assert_logits_close,
    assert_rows_match,
    engine_logits,
    mean_kl,
    random_ids,
    recorded_logits,
    transformers_logits,
)
from support.models import TINY_VOCABULARY, copy_model, lively_model, save_model

IDS = random_ids(40)
SIZES = TINY_VOCABULARY | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
MODELS = {
    "Gemma": {"head_dim": 32},
    "Gemma2": {"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    "Olmo3": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "Olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "Phi": {"partial_rotary_factor": 0.5},
    # The built-in code has no such activation.
    "Phi3": {"sliding_window": 7, "hidden_act": "gelu"},
    "Mixtral": {"num_local_experts": 4, "hidden_act": "gelu"},
}
SAMPLE = ("Gemma2", "Mixtral")


def config_of(name):
    return getattr(transformers, f"{name}Config")(**SIZES | MODELS[name])


def reference_of(name):
    model = lively_model(config_of(name))
    model.set_attn_implementation("eager")  # the default leaves out the soft cap
    return model


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_model(config_of("Phi"), tmp_path_factory.mktemp("phi"))


@pytest.mark.parametrize("name", [pytest.param(one, marks=() if one in SAMPLE else pytest.mark.slow) for one in MODELS])
def test_logits_match_transformers(make_llm, tmp_path, name):
    folder, expected = save_model(config_of(name), tmp_path), transformers_logits(reference_of(name), IDS)
    assert_logits_close(engine_logits(make_llm(folder), IDS), expected)
    assert_logits_close(engine_logits(make_llm(folder, max_num_batched_tokens=7), IDS, 10), expected)
    assert_logits_close(engine_logits(make_llm(folder, disabled_kernels="*"), IDS, 10), expected)


def test_sequences_in_one_step_do_not_see_each_other(make_llm, phi):
    llm = make_llm(phi, max_num_batched_tokens=24)
    prompts = [{"prompt_token_ids": random_ids(length, seed=length)} for length in (3, 30, 11)]
    with recorded_logits(llm) as rows:
        llm.generate(prompts, SamplingParams(max_tokens=4, seed=0, ignore_eos=True), use_tqdm=False)
    assert_rows_match(rows, reference_of("Phi"))


@pytest.mark.slow
def test_the_real_gpt2(make_llm):
    name = "openai-community/gpt2"
    llm = make_llm(name, max_num_batched_tokens=8)
    ids = llm.get_tokenizer().encode("The tower is 324 metres tall, about the same height as an 81-storey building.")
    assert_logits_close(engine_logits(llm, ids, 6), transformers_logits(name, ids))
    with pytest.raises(RequestError, match="--chat-template"):
        llm.chat([{"role": "user", "content": "hi"}])


def test_our_linear_kernels_are_put_in(make_llm, phi):
    exact, rounded = (engine_logits(make_llm(phi, quantization=one), IDS) for one in (None, "int8"))
    assert 1e-7 < mean_kl(rounded, exact) < 1e-2


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("name", ["Mixtral", pytest.param("Olmoe", marks=pytest.mark.slow)])
def test_experts_use_our_linear_kernels(make_llm, tmp_path, name, settings):
    llm = make_llm(save_model(config_of(name), tmp_path), **settings)
    assert llm.engine.core.plan.is_traced == (name == "Olmoe")  # no op has the other's activation
    assert any(getattr(weight, "num_experts", 0) for weight in llm.engine.core.plan.weights)
    # A near tie between experts may fall the other way, and then that token differs. The median does not.
    errors = (engine_logits(llm, IDS, 3) - transformers_logits(tmp_path, IDS)).abs().amax(1)
    assert 1e-4 < errors.median() < 0.2


def test_code_that_borrows_a_known_model_type(make_llm, phi, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    own = {"architectures": ["Doubled"], "auto_map": {"AutoModelForCausalLM": "doubled.Doubled"}}
    folder = copy_model(phi, tmp_path / "doubling", config=own)
    (folder / "doubled.py").write_text(
        "from transformers import PhiForCausalLM\n"
        "class Doubled(PhiForCausalLM):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits * 2\n"
        "        return output\n"
    )
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        make_llm(folder)
    assert_logits_close(engine_logits(make_llm(folder, trust_remote_code=True), IDS), 2 * transformers_logits(phi, IDS))


def test_dummy_weights(make_llm, phi):
    assert engine_logits(make_llm(phi, load_format="dummy", dtype="bfloat16"), IDS, 3).isfinite().all()


def test_no_weight_is_left_at_its_initial_value(make_llm, tmp_path):
    folder, name = save_model(config_of("Phi"), tmp_path), "model.layers.1.mlp.fc1.bias"
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name][1:].clone()}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{name} .* has shape"):
        make_llm(folder)
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"lacks the tensor {name}"):
        make_llm(folder)


def test_tensor_parallelism_is_refused(make_llm, phi):
    with pytest.raises(SettingsError, match="tensor_parallel_size"):
        make_llm(phi, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        ("MambaConfig", "MambaForCausalLM"),
        ("BloomConfig", "BloomForCausalLM"),
        ("T5Config", "T5Model"),
        ("ElectraConfig", "ElectraModel"),
    ],
)
def test_a_model_without_plain_causal_attention_is_refused_by_name(make_llm, tmp_path, config, architecture):
    getattr(transformers, config)(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=architecture):
        make_llm(tmp_path, skip_tokenizer_init=True, load_format="dummy")
