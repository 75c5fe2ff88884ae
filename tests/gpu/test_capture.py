"""Graphs on the emulator's capturer, which freezes addresses and scalars as a GPU's does."""

from contextlib import contextmanager

import pytest
import torch

from fuseplane import SamplingParams
from fuseplane_emulator.capture import HostCapturer, HostReadError, launch
from fuseplane_emulator.runtime import EmulatedRuntime
from fuseplane_gpu.capture import pieces
from fuseplane_gpu.capture.padding import Padding, padding_writes
from fuseplane_gpu.triton_kernels import pages, rowwise
from support.logits import random_ids, recorded_logits
from support.plans import ON_RANDOM_WEIGHTS, write_config

SETTINGS = ON_RANDOM_WEIGHTS | {"platform": "cuda_sm90", "without": ["flashinfer"], "dtype": "float32"}
SETTINGS |= {"max_num_seqs": 4, "max_num_batched_tokens": 10, "async_scheduling": False}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("model"), num_hidden_layers=1, vocab_size=64, **SIZES)


def run(llm):
    """Steps of 10 and 5 tokens that mix prompts with decode, then decode for 3, 2 and 1 sequences."""
    prompts = [{"prompt_token_ids": random_ids(count, count, 64)} for count in (7, 1, 5)]
    params = [
        SamplingParams(max_tokens=3, temperature=0, ignore_eos=True),
        SamplingParams(max_tokens=4, seed=1, top_p=0.8, repetition_penalty=1.5, ignore_eos=True),
        SamplingParams(max_tokens=4, seed=2, top_k=9, ignore_eos=True),
    ]
    with recorded_logits(llm) as rows:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    rows.sort(key=lambda row: (row[0][0], len(row[0])))  # by sequence and position
    return [one.outputs[0].token_ids for one in outputs], torch.stack([logits for _, logits in rows])


def is_right(llm, make_llm, model):
    ours, theirs = run(llm), run(make_llm(model, emulate=True, optimization_level=0, **SETTINGS))
    return ours[0] == theirs[0] and torch.allclose(ours[1], theirs[1], atol=1e-4)


def graphs_of(llm):
    """The number of stages at each size: those for decode, and the others."""
    captured = llm.engine.core.runner.runtime.graphs.captured
    return [
        {one.num_tokens: len(graph.stages) for one, graph in captured.items() if one.is_decode == is_decode}
        for is_decode in (True, False)
    ]


# Piecewise: a graph, attention, a graph, and the logits. Whole: a graph, and in a mixed step the logits.
WHOLE, PIECEWISE = dict.fromkeys((1, 2, 4), 1), dict.fromkeys((2, 4, 8, 10), 4)
WHOLE_MIXED = dict.fromkeys(PIECEWISE, 2)
ONLY_PIECEWISE = dict.fromkeys((1, 2, 4, 8, 10), 4)


@pytest.mark.parametrize(
    ("config", "support", "expected"),
    [
        ({"cudagraph_mode": "FULL_AND_PIECEWISE"}, "always", [WHOLE, WHOLE_MIXED]),
        ({"cudagraph_mode": "FULL_AND_PIECEWISE"}, "decode", [WHOLE, PIECEWISE]),
        ({"cudagraph_mode": "PIECEWISE"}, "always", [{}, ONLY_PIECEWISE]),
        ({"cudagraph_mode": "FULL", "splitting_ops": ["add"]}, "always", [WHOLE, WHOLE_MIXED]),
        ({"cudagraph_mode": "FULL"}, "decode", [WHOLE, PIECEWISE]),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, "always", [WHOLE, {}]),
        ({"cudagraph_mode": "NONE"}, "always", [{}, {}]),
        ({"cudagraph_mode": "PIECEWISE", "splitting_ops": []}, "always", [{}, dict.fromkeys(ONLY_PIECEWISE, 2)]),
        ({"splitting_ops": []}, "never", [{}, ONLY_PIECEWISE]),
        ({"splitting_ops": ["embedding", "rotary_embedding", "add"]}, "always", [WHOLE, dict.fromkeys(PIECEWISE, 8)]),
    ],
)
def test_every_mode_replays_to_the_right_answer(make_llm, model, monkeypatch, config, support, expected):
    monkeypatch.setattr(pages.PagedCache, "capture_support", support)
    llm = make_llm(model, emulate="kernels", compilation_config=config, **SETTINGS)
    assert graphs_of(llm) == expected
    monkeypatch.delattr(HostCapturer, "capture")  # every graph exists before the first request
    assert is_right(llm, make_llm, model)


def test_steps_are_padded_within_their_token_range(make_llm, model):
    """The fusion ends at 3 tokens, so that is a size, and 5 tokens go to the other range's 8."""
    passes = {"fuse_rope_kvcache": True, "rope_kvcache_fusion_max_token_num": 3}
    settings = SETTINGS | {"platform": "rocm_gfx950", "without": ["aiter"], "dtype": "float16"}
    runtime = make_llm(model, emulate="kernels", compilation_config={"pass_config": passes}, **settings)
    runtime = runtime.engine.core.runner.runtime
    step = type("Step", (), {"all_decode": True, "most_tokens": 0})

    def padding(num_tokens, num_seqs):
        step.num_tokens, step.num_seqs = num_tokens, num_seqs
        return runtime.padding(step)

    assert [padding(3, 3), padding(4, 4)] == [Padding(3, True, True), Padding(4, True, True)]
    assert [padding(3, 1), padding(5, 2), padding(9, 4)] == [Padding(size, True) for size in (3, 8, 10)]
    assert padding(11, 1) == Padding(11)


@pytest.mark.parametrize("changes", [{"disabled_kernels": "triton_sample"}, {"attention_backend": "reference"}])
def test_references_that_read_the_host_stay_out_of_graphs(make_llm, model, changes):
    assert is_right(make_llm(model, emulate="kernels", **SETTINGS, **changes), make_llm, model)


@pytest.mark.parametrize("level", [0, 2])
def test_running_ahead_gives_the_same_tokens(make_llm, model, level):
    llm = make_llm(model, emulate="kernels", optimization_level=level, **SETTINGS | {"async_scheduling": None})
    assert is_right(llm, make_llm, model)


def test_a_plan_that_reads_the_device_finds_its_own_step_there(make_llm, model, monkeypatch):
    def plan(cache, step, original=pages.PagedCache.plan):
        original(cache, step)
        is_current.append(torch.equal(*(one.context_lens[: step.num_seqs] for one in (step, step.on_host))))

    is_current = []
    monkeypatch.setattr(pages.PagedCache, "plan", plan)
    monkeypatch.setattr(pages.PagedCache, "plans_on_host", False)
    assert is_right(make_llm(model, emulate="kernels", **SETTINGS), make_llm, model)
    assert is_current and all(is_current)


def test_a_rebound_tensor_replays_wrongly(make_llm, model, monkeypatch):
    def plan(cache, step, original=pages.PagedCache.plan):
        original(cache, step)
        cache.sequences = cache.sequences._replace(context_lens=step.context_lens.clone())

    monkeypatch.setattr(pages.PagedCache, "plan", plan)
    monkeypatch.setattr(pages.PagedCache, "plans_on_host", False)
    assert is_right(make_llm(model, emulate="kernels", optimization_level=1, **SETTINGS), make_llm, model)
    assert not is_right(make_llm(model, emulate="kernels", optimization_level=2, **SETTINGS), make_llm, model)


def test_padding_that_keeps_stale_slots_replays_wrongly(make_llm, model, monkeypatch):
    monkeypatch.setattr(pieces, "padding_writes", lambda *args: [one for one in padding_writes(*args) if one[2] != -1])
    assert not is_right(make_llm(model, emulate="kernels", **SETTINGS), make_llm, model)


def test_a_kernel_that_reads_the_host_fails_at_the_start(make_llm, model, monkeypatch):
    monkeypatch.setattr(rowwise, "silu_and_mul", lambda x: x[:, :32] * float(x.max()))
    with pytest.raises(HostReadError):
        make_llm(model, emulate="kernels", compilation_config={"custom_ops": ["+silu_and_mul"]}, **SETTINGS)


def captured(work):
    with HostCapturer().preparing():
        return HostCapturer().capture(work)


@pytest.mark.parametrize(
    "read",
    [
        *(torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.nonzero, torch.unique),
        *(lambda x: x[0].item(), lambda x: bool(x[0]), lambda x: x[x > 0], lambda x: x + torch.tensor([1, 2, 3])),
    ],
)
def test_any_crossing_fails_except_inside_a_launch(read):
    x = torch.arange(3)
    with pytest.raises(HostReadError):
        captured(lambda: read(x))
    captured(lambda: launch(read)(x))()


def test_scalars_are_frozen_and_tensors_are_read_again(launched):
    x, state = torch.ones(2, 8), {"factor": 2.0}

    def work():
        state["out"] = launch(lambda one, shift: one + shift)(
            rowwise.silu_and_mul(x * state["factor"]), state["factor"]
        )

    replay = captured(work)
    assert not launched
    state["factor"] = 100.0
    x.fill_(10.0)
    replay()
    assert torch.allclose(state["out"], torch.full((2, 4), 402.0))


def test_a_librarys_contexts_and_releases(make_llm, model, monkeypatch):
    events = []

    @contextmanager
    def noted(name, runtime):
        events.append((name, len(runtime.graphs.captured)))
        yield
        events.append((name, len(runtime.graphs.captured)))

    def make(runtime, *args, original=EmulatedRuntime.__init__):
        original(runtime, *args)
        runtime.around_warm_up["library"] = lambda: noted("tuning", runtime)
        runtime.on_close(lambda: events.append(("closed", len(runtime.graphs.captured))))

    monkeypatch.setattr(EmulatedRuntime, "__init__", make)
    make_llm(model, emulate="kernels", **SETTINGS).close()
    assert events == [("tuning", 0)] * 2 + [("closed", 0)]
