"""A model on several ranks gives the logits that it gives on one."""

import functools
import json
from pathlib import Path

import pytest
import torch

from fuseplane import BeamSearchParams, SamplingParams
from fuseplane.backend import LinearWeight
from fuseplane.errors import SettingsError
from fuseplane.models.sharing import SplitError, share_heads
from support.cache import assert_idle
from support.families import FAMILIES, family_config
from support.logits import assert_logits_close, engine_logits, mean_kl, random_ids
from support.models import llama_config, save_model
from support.plans import ON_RANDOM_WEIGHTS, report_of, write_config

pytestmark = pytest.mark.usefixtures("forked_workers")
IDS = random_ids(23)
SAMPLE = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v2_lite", "deepseek_v3", "gpt_oss", "qwen3_next")
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_model(family_config(family), tmp_path_factory.mktemp(family)))


def compare(make_llm, model, size, ids=IDS, **settings):
    one, several = (engine_logits(make_llm(model, tensor_parallel_size=each, **settings), ids, 3) for each in (1, size))
    assert one.std() > 0.01
    assert_logits_close(several, one)


@pytest.mark.parametrize(
    ("family", "size"),
    [
        *(pytest.param(family, 2, marks=() if family in SAMPLE else pytest.mark.slow) for family in FAMILIES),
        # Uneven parts, and more ranks than KV heads, for each kind of attention and of MLP.
        *(
            pytest.param(family, size, marks=pytest.mark.slow)
            for family in ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next")
            for size in (3, 4)
        ),
        pytest.param("minimax_m2", 3, marks=pytest.mark.slow),
        pytest.param("phi3", 3, marks=pytest.mark.slow),
    ],
)
def test_every_family(make_llm, saved, family, size):
    compare(make_llm, saved(family), size, max_num_batched_tokens=9)


@pytest.mark.parametrize(
    "settings", [{"disabled_kernels": "*"}, {"disabled_kernels": "cpu_shared_*"}, {"optimization_level": 0}]
)
def test_on_gloo_and_eagerly(make_llm, saved, settings):
    compare(make_llm, saved("gpt_oss"), 2, **settings)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("settings", [{}, {"disabled_kernels": "*"}])
def test_an_odd_vocabulary_and_uneven_heads(make_llm, tmp_path, tied, settings):
    sizes = {
        "vocab_size": 391,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = save_model(llama_config(**sizes, tie_word_embeddings=tied), tmp_path)
    compare(make_llm, model, 2, ids=[0, 390, 223, 224, *IDS], **settings)


@pytest.mark.slow
def test_smollm2(make_llm, smollm2):
    size = 3
    one, several = (make_llm(smollm2, dtype="float32", tensor_parallel_size=each) for each in (1, size))
    ids = one.get_tokenizer().encode("The three laws of motion say that a body at rest")
    assert_logits_close(engine_logits(several, ids, 2), engine_logits(one, ids, 2))
    params = SamplingParams(seed=3, max_tokens=12)
    texts = [llm.generate("Once upon a time", params, use_tqdm=False)[0].outputs[0].text for llm in (one, several)]
    assert texts[0] == texts[1] != ""
    assert several.engine.core.memory.weight_bytes < 1.15 * one.engine.core.memory.weight_bytes / size


def test_a_step_longer_than_the_shared_buffer(make_llm, tmp_path):
    model = write_config(tmp_path, hidden_size=4096, dtype="float32", num_hidden_layers=1)
    compare(make_llm, model, 2, ids=random_ids(300), **ON_RANDOM_WEIGHTS)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
@pytest.mark.slow
def test_every_checkpoint_format(make_llm, name):
    """A tiny checkpoint's groups may forbid a split. The next test has each scheme at a size that allows one."""
    vocab_size = json.loads((FIXTURES / name / "config.json").read_text())["vocab_size"]
    settings = {"dtype": "float32", "skip_tokenizer_init": True, "disabled_kernels": "cpu_linear_int"}
    try:
        compare(make_llm, FIXTURES / name, 2, ids=random_ids(9, vocab_size=vocab_size), **settings)
    except SettingsError as error:
        assert "quantisation group" in str(error) and str(error).endswith("choose from 1")
        pytest.skip("its groups allow no split")


def gptq(**changes):
    return {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False} | changes}


@pytest.mark.parametrize("scheme", ["fp8_static", "fp8_token", "fp8_group", "nvfp4", "int4", "int8", "fp8"])
@pytest.mark.parametrize("family", ["Llama", pytest.param("DeepseekV3", marks=pytest.mark.slow)])
def test_every_scheme(make_llm, tmp_path, family, scheme):
    sizes = {"num_attention_heads": 8, "moe_intermediate_size": 256, "first_k_dense_replace": 1, "dtype": "float32"}
    is_online = scheme in ("int4", "int8", "fp8")
    model = write_config(tmp_path, family, "16" if is_online else scheme, **sizes)
    compare(make_llm, model, 2, quantization=scheme if is_online else None, **ON_RANDOM_WEIGHTS)


@pytest.mark.parametrize("name", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_integer_kernels_in_bfloat16(make_llm, saved, name):
    logits = [
        engine_logits(make_llm(saved("qwen3"), dtype="bfloat16", quantization=name, tensor_parallel_size=size), IDS)
        for size in (1, 2)
    ]
    assert mean_kl(*logits) < 5e-3


@pytest.mark.parametrize("act_order", [False, True])
def test_a_width_of_384_in_groups_of_128(make_llm, tmp_path, act_order):
    model = write_config(
        tmp_path, intermediate_size=384, num_attention_heads=8, dtype="float32", **gptq(desc_act=act_order)
    )
    compare(make_llm, model, 2, **ON_RANDOM_WEIGHTS)


def test_a_split_that_cannot_be_made_names_the_sizes_that_can(make_llm, tiny_llama, tmp_path):
    model = write_config(tmp_path, intermediate_size=384, num_attention_heads=32, num_key_value_heads=8, **gptq())
    with pytest.raises(SettingsError, match=r"384 inputs of \S+down_proj .* multiples of 128.*choose from 1, 2, 3$"):
        make_llm(model, tensor_parallel_size=4, **ON_RANDOM_WEIGHTS)
    with pytest.raises(SettingsError, match=r"query heads.*choose from 1, 2, 3, 4$"):
        make_llm(tiny_llama, tensor_parallel_size=5)


def test_heads_are_covered_once_and_read_their_own_kv_head():
    outcomes = set()
    for num_kv_heads, group, size, unit in torch.cartesian_prod(
        *map(torch.tensor, ([1, 3, 8], [1, 3, 4], range(1, 14), [1, 64, 96]))
    ).tolist():
        try:
            queries, kv = share_heads(num_kv_heads * group, num_kv_heads, 32, 0, size, unit)
        except SplitError:
            outcomes.add("refused")
            continue
        outcomes.add("replicated" if size > num_kv_heads else "divided")
        assert [head for part in queries.parts for head in part] == list(range(num_kv_heads * group))
        for own, own_kv in zip(queries.parts, kv.parts, strict=True):
            assert own.start * 32 % unit == 0
            assert [own_kv[index // (len(own) // len(own_kv))] for index in range(len(own))] == [
                head // group for head in own
            ]
    assert outcomes == {"refused", "replicated", "divided"}


def test_sampling_swapping_and_beams_agree_with_one_rank(make_llm):
    def run(size):
        llm = make_llm(tensor_parallel_size=size, num_gpu_blocks_override=8, preemption_mode="swap")
        prompts = [{"prompt_token_ids": random_ids(20, seed)} for seed in range(4)]
        params = SamplingParams(
            n=2, seed=1, top_p=0.9, repetition_penalty=1.2, max_tokens=20, ignore_eos=True, logprobs=2
        )
        tokens = [one.token_ids for output in llm.generate(prompts, params, use_tqdm=False) for one in output.outputs]
        assert llm.get_stats().swaps
        (beams,) = llm.beam_search(prompts[:1], BeamSearchParams(beam_width=3, max_tokens=4))
        assert_idle(llm)
        return tokens, [beam.tokens for beam in beams.sequences]

    assert run(2) == run(1)


def test_a_rank_holds_only_its_part(make_llm, tiny_llama, tmp_path):
    one, two = (make_llm(tensor_parallel_size=size).engine for size in (1, 2))
    held = [
        sum(weight.num_bytes for weight in engine.core.plan.weights if isinstance(weight, LinearWeight))
        for engine in (one, two)
    ]
    assert held[1] < 0.6 * held[0]
    assert two.core.memory.bytes_per_block == one.core.memory.bytes_per_block // 2
    kernels = report_of(tiny_llama, "cpu", tensor_parallel_size=2)["kernels"]
    assert all(entry["kernel"].startswith("cpu_") for entry in kernels)
