"""Whole models under `--emulate=kernels`, against the same platform's plain `--emulate -O0`."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import torch

from fuseplane.backend import LinearWeight
from fuseplane.compiler.graph import op_nodes
from fuseplane.engine import rank
from support.logits import engine_logits, random_ids
from support.plans import ON_RANDOM_WEIGHTS

# Of the logits' spread. With experts or quantised activations, only float32 keeps rounding from changing a choice.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# What may be left to PyTorch: moving values, the residual sum, and collectives.
_PLAIN = {"add", "split", "split_heads", "concat", "pad", "take_rows"}
_COLLECTIVES = {"all_reduce", "gather_columns", "reduce_scatter", "all_gather", "own_tokens"}
# Their references only call a method of the packed weight, or of the cache.
_METHODS = {"linear", "quantized_linear", "embedding", "write_kv", "attention"}
_ONLY_OURS = ("optimization_level", "enforce_eager")


def emulated_error(make_llm, model, platform, flags=(), num_tokens=6, num_decoded=1, **settings):
    """The LLM, its logits' largest error over their spread, and how often each (op, kernel) was called.

    The weights are random unless `load_format` is given. With several ranks, calls are not counted.
    """
    settings = ON_RANDOM_WEIGHTS | {"platform": platform, "max_num_seqs": 4} | settings
    config = {"custom_ops": ["all"]} | settings.pop("compilation_config", {})
    config["pass_config"] = dict.fromkeys(flags, True) | config.get("pass_config", {})
    ids, called, bind = random_ids(num_tokens, vocab_size=32), Counter(), rank.bind

    plain = {name: value for name, value in settings.items() if name not in _ONLY_OURS}
    baseline = make_llm(model, emulate=True, optimization_level=0, **plain)
    expected = engine_logits(baseline, ids, num_decoded)
    baseline.close()

    def counted(call):
        def run(**args):
            called[call.site.op, call.kernel] += 1
            return call.run(**args)

        return replace(call, run=run)

    def bind_counting(*args):
        program = bind(*args)
        return replace(program, calls=tuple(map(counted, program.calls)))

    with patch.object(rank, "bind", bind_counting):
        llm = make_llm(model, emulate="kernels", compilation_config=config, **settings)
    actual = engine_logits(llm, ids, num_decoded)
    assert actual.isfinite().all() and expected.isfinite().all()
    return llm, float((actual - expected).abs().max() / expected.std()), called


def assert_kernels_match(make_llm, model, platform, flags=(), expected=(), tolerance=None, **settings):
    """Each of `flags` fuses, each `expected` kernel is planned, all that are planned run, and nothing falls back.

    `settings` also takes `emulated_error`'s arguments. Returns the LLM.
    """
    llm, error, called = emulated_error(make_llm, model, platform, flags, **settings)
    plan = llm.engine.plan
    assert error < (tolerance or TOLERANCES[plan.cache.dtype])
    assert set(flags) <= {site.fusion for site in plan.sites if site.outcome == "fused"}

    selector = plan.selector
    nodes = (pair for part in plan.ranges for pair in op_nodes(part.graph))
    planned = {(op.name, selector.kernel(selector.site(node, op), op).chosen.name) for node, op in nodes}
    owners = {selector.linear(one).chosen.name for one in plan.weights if isinstance(one, LinearWeight)}
    owners.add(selector.attention.chosen.name)
    assert "reference" not in owners
    assert {op for op, kernel in planned if kernel in ("reference", "inductor")} <= _PLAIN | _COLLECTIVES | _METHODS
    assert set(expected) <= owners | {kernel for _, kernel in planned}
    if plan.settings.tensor_parallel_size == 1:
        assert set(called) == planned
    return llm
