"""Every built-in backend passes through the kit. The GPUs' run on their emulator."""

import pytest

from fuseplane.testing import conformance

slow = pytest.mark.slow
EMULATED = {"emulate": "kernels"}

test_a_sample_of_cpu = conformance(platform="cpu", only=["kernel/cpu_rms_norm", "linear/*/int4", "*/pages", "level/2"])
test_a_sample_of_cuda_sm80 = conformance(platform="cuda_sm80", only=["linear/*/int4"], **EMULATED)
test_a_sample_of_cuda_sm90 = conformance(platform="cuda_sm90", only=["kernel/triton_quantize"], **EMULATED)
test_a_sample_of_cuda_sm100 = conformance(platform="cuda_sm100", only=["linear/flashinfer*/nvfp4"], **EMULATED)
test_a_sample_of_rocm = conformance(platform="rocm_gfx942", only=["linear/aiter_fp8_linear"], **EMULATED)

test_cpu = slow(conformance(platform="cpu"))
# The Triton kernels are shared, so one platform has them all, and each other has what is its own.
OWN = ["kernel/triton*", "kernel/TRITON*", "cell/*/fp8_group", "attention/*/swaps", "capture/FULL_AND_PIECEWISE"]
FLASHINFER = ["kernel/flashinfer*", "linear/flashinfer*", "*/FLASHINFER*", "cell/*/*nvfp4"]
AITER = ["kernel/aiter*", "linear/aiter*", "*/ROCM*", "cell/fuse_act_*", "cell/*mla*"]
test_cuda_sm80 = slow(conformance(platform="cuda_sm80", only=["cell", "linear/triton_weight*"], sample=8, **EMULATED))
test_cuda_sm90 = slow(conformance(platform="cuda_sm90", without=["flashinfer"], only=OWN, **EMULATED))
test_cuda_sm100 = slow(conformance(platform="cuda_sm100", only=FLASHINFER, skip=["invariance"], **EMULATED))
test_rocm = slow(conformance(platform="rocm_gfx942", only=AITER, skip=["invariance"], **EMULATED))


@slow
@pytest.mark.parametrize(
    "name", ["decode/1B", "attention/TRITON_ATTN", "linear/torch_linear", "kernel/triton_quantize/quantize"]
)
def test_the_timings_run_on_cuda_sm90(run_here, name):
    result = run_here(f"timing/{name}", platform="cuda_sm90", without=["flashinfer"], **EMULATED)
    assert result.status == "passed", result.message
    figures = result.details.get("times", [result.details])
    assert all(value > 0 for one in figures for value in one.values() if not isinstance(value, str))
    assert "PyTorch" in result.details["summary"] or "transformers" in result.details["summary"]


def test_a_model_that_does_not_fit_is_not_timed(flawed, run_here):
    result = run_here("timing/decode/8B", platform="flawed", timing=True)
    assert result.status == "skipped"
    assert "the device has 4.0 GiB" in result.message


def test_a_missing_library_is_the_reason_to_skip_on_cuda_sm90(run_here):
    result = run_here("attention/FLASHINFER/pages", platform="cuda_sm90", without=["flashinfer"], **EMULATED)
    assert (result.status, result.message) == ("skipped", "it needs flashinfer, which is not installed")
