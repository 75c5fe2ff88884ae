"""The kit can fail: each planted fault is caught, by a check that passes without it."""

import re

import pytest

NORM, QUANTIZE = "kernel/flawed_rms_norm/rms_norm", "kernel/flawed_quantize/quantize"
ROPE, PAGES = "kernel/flawed_rope_write_kv/rope_write_kv", "attention/flawed_cache/pages"
WRONG = "values are wrong"
# The fault, a check that catches it, and what that says.
FAULTS = [
    ("dropped epsilon", NORM, WRONG),
    ("ignored stride", NORM, "has nan"),
    ("changed input", NORM, "changes its argument x"),
    ("wrong type", NORM, "torch.float32, and the reference gives"),
    ("inverted scale", QUANTIZE, "dequantised"),
    ("no clamp", QUANTIZE, "dequantised"),
    ("rounding toward zero", QUANTIZE, "off on average"),
    ("wrong pairs", ROPE, "result 0"),
    ("key stored as the value", ROPE, "result 2"),
    ("ignored top-p", "kernel/flawed_sample/sample", WRONG),
    ("residual left out", "kernel/flawed_add_and_norm/add_and_norm", "result 1"),
    ("misspelt op", "kernel/flawed_rmsnorm/rmsnorm", "no plan has an op called rmsnorm"),
    ("ignored last page", PAGES, "a step of 1 token"),
    ("pages taken as contiguous", PAGES, "outside its pages"),
    ("masked by multiplying", PAGES, "has nan"),
    ("write outside its slot", PAGES, "belongs to no sequence"),
    ("ignored window", PAGES, "window 21"),
    ("ignored sinks", PAGES, "sinks"),
    ("copies out of order", "attention/flawed_cache/copies", "has nan"),
    ("lost swap", "attention/flawed_cache/swaps", "has nan"),
    ("lost swap", "engine/preemption/swap", "positions are wrong"),
    ("dropped bias", "linear/flawed_linear/16", "with a bias"),
    ("no empty inputs", "linear/flawed_linear/16", "no rows"),
    ("ignored zero points", "linear/flawed_linear/int4", WRONG),
    ("ignored act-order", "linear/flawed_linear/int4_act_order", WRONG),
    ("inverted global scale", "linear/flawed_linear/nvfp4", WRONG),
    ("one scale for merged shards", "linear/flawed_linear/fp8_static", WRONG),
    ("norm that depends on the batch", "invariance/flawed_rms_norm/rms_norm", "claims to be invariant"),
    ("product that depends on the batch", "invariance/flawed_linear/weights", "claims to be invariant"),
    ("attention that depends on the batch", "invariance/flawed_cache/cache", "claims to be invariant"),
    ("product that depends on the batch", "invariance/engine", "beside the others"),
    ("cell with no kernel", "cell/fuse_act_quant/fp8_static", "never fires .*kernel"),
    ("pattern that never matches", "cell/fuse_flawed/16", "never fires .*no model has a site"),
    ("wrong rewrite", "cell/fuse_flawed/16", "positions are wrong"),
    ("stale captured length", "capture/FULL", "positions are wrong"),
    ("rows in the step's order", "engine/prompt_logprobs", "positions are wrong"),
    ("ignored window", "model/Mistral/16", "positions are wrong"),
    ("inverted scale", "model/Llama/fp8_static", "positions are wrong"),
    ("scale a little too large", "model/Llama/fp8_static", "off on average"),
    ("residual left out", "level/2", "positions are wrong"),
]
# These exist only with their fault. The CPU's own claims of invariance are the ones that pass.
ONLY_WITH_IT = ("rmsnorm", "/weights", "/cache", "invariance/engine", "fuse_act_quant")
SOUND = list(dict.fromkeys(name for _, name, _ in FAULTS if not any(part in name for part in ONLY_WITH_IT)))


@pytest.fixture
def run(flawed, run_here):
    return lambda name, fault="": run_here(name, platform="flawed", additional_config={"flawed": {"fault": fault}})


@pytest.mark.parametrize(("fault", "name", "message"), FAULTS, ids=[f"{fault}-{name}" for fault, name, _ in FAULTS])
def test_a_planted_fault_is_caught(run, fault, name, message):
    result = run(name, fault)
    assert result.status == "failed"
    assert re.search(message, result.message), result.message


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_without_its_fault_the_check_passes(run, name):
    result = run(name)
    assert (result.status, result.message) == ("passed", "")
    assert result.details["steps"]


def test_the_failing_input_is_cut_down_to_the_smallest(run):
    message = run(NORM, "rows past a tile").message
    assert re.search(
        r"smallest failing input: rms_norm\(x=\w+\[tokens, \d+\].*\n.*odd sizes.*\n  a step of 9 ", message
    )


@pytest.mark.slow
def test_a_kernel_that_nothing_reaches_is_reported_with_its_reason(run):
    result = run("kernel/flawed_add/add", "declines all")
    assert result.status == "unreached"
    assert "never in the mood" in result.message
