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
test_cuda_sm80 = slow(conformance(platform="cuda_sm80", **EMULATED))
test_cuda_sm90 = slow(conformance(platform="cuda_sm90", without=["flashinfer"], **EMULATED))
test_cuda_sm100 = slow(conformance(platform="cuda_sm100", **EMULATED))
test_rocm_gfx942 = slow(conformance(platform="rocm_gfx942", **EMULATED))

# Each of these differs from a run above in a few kernels, and has the checks that reach those.
FP8 = ["linear/*/fp8*", "cell/*/fp8*", "model/*/fp8*"]
FLASHINFER = ["kernel/flashinfer*", "linear/flashinfer*", "*/FLASHINFER*"]
TRITON_GEMM = {"additional_config": {"rocm": {"use_triton_gemm": True}}, "only": ["linear/aiter_triton_gemm"]}
test_cuda_sm89 = slow(conformance(platform="cuda_sm89", only=FP8, **EMULATED))
test_flashinfer_on_cuda_sm90 = slow(conformance(platform="cuda_sm90", only=FLASHINFER, **EMULATED))
test_rocm_gfx950 = slow(conformance(platform="rocm_gfx950", only=FP8, **EMULATED))
test_aiters_triton_gemm = slow(conformance(platform="rocm_gfx942", **TRITON_GEMM, **EMULATED))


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
