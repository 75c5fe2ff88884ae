"""Sequence parallelism and its overlapped products, on two real processes, inside graphs."""

import pytest
from gpu.cards import Card
from parallel.conftest import forked_workers  # noqa: F401

from support.emulation import assert_kernels_match, on_kernels
from support.plans import COLLECTIVE_CELLS, passes, report_of, write_config

pytestmark = pytest.mark.usefixtures("forked_workers")
# Three tokens are padded to a graph of 4, and one token to a row for each rank.
SETTINGS = {"tensor_parallel_size": 2, "without": ["flashinfer"], "max_num_batched_tokens": 4}
SETTINGS |= passes(sp_min_token_num=1)
KERNELS = {"enable_sp": "torch.distributed", "fuse_gemm_comms": "symm_mem"}


def cells():
    for flag, variant, platform in COLLECTIVE_CELLS:
        if flag in KERNELS:
            is_quick = (flag, variant, platform) == ("fuse_gemm_comms", "16", "cuda_sm90")
            yield pytest.param(flag, variant, platform, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("flag", "variant", "platform"), list(cells()))
def test_a_cell(make_llm, tmp_path, bound, flag, variant, platform):
    model = write_config(tmp_path, scheme=variant, num_hidden_layers=1, attention_bias=True)
    # Another rounding would change FP8 codes, so there the same kernels, unfused, are the measure.
    kernel, baseline = KERNELS[flag], None if variant == "16" else on_kernels(platform, **SETTINGS)
    assert_kernels_match(make_llm, model, platform, [flag], [kernel], baseline=baseline, num_tokens=4, **SETTINGS)
    bound.append((kernel, variant, Card(platform.removeprefix("cuda_"), "cpu", []).device))


@pytest.mark.slow
def test_flashinfers_weights_serve_too(make_llm, tmp_path):
    model, settings = write_config(tmp_path, scheme="fp8_static", num_hidden_layers=1), SETTINGS | {"without": []}
    settings |= passes(sp_min_token_num=1, fuse_allreduce_rms=False)
    baseline = on_kernels("cuda_sm100", **settings)
    assert_kernels_match(
        make_llm, model, "cuda_sm100", ["fuse_gemm_comms"], baseline=baseline, num_tokens=4, **settings
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"dtype": "float16"}, "writes bfloat16, not float16"), ({"hidden_size": 144}, "multiples of 16")],
)
def test_what_the_scaled_product_cannot_take_is_declined(tmp_path, changes, reason):
    model = write_config(tmp_path, scheme="fp8_static", **changes)
    report = report_of(model, "cuda_sm90", tensor_parallel_size=2, **passes("fuse_gemm_comms", sp_min_token_num=1))
    assert all(reason in site["reason"] for site in report["sites"] if site["fusion"] == "fuse_gemm_comms")
    assert any(reason in warning for warning in report["warnings"])
    assert not any(warning.startswith("sp_min_token_num") for warning in report["warnings"])
