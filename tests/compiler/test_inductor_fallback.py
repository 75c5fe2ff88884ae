"""When Inductor fails, a piece's ops run the backend's kernels, and the report names the piece."""

import pytest

from fuseplane.compiler import inductor, lower
from fuseplane.errors import SettingsError
from support.logits import assert_logits_close, engine_logits, random_ids

UNFUSED = dict.fromkeys(("fuse_rope_kvcache", "fuse_linear_act", "fuse_linear_residual", "fuse_norm_linear"), False)
PIECES = ["rms_norm", "rotary_embedding", "add+rms_norm", "silu_and_mul", "add+take_rows+rms_norm"]


@pytest.fixture
def start(make_llm, tmp_path, monkeypatch):
    """Returns the LLM, its lowering's report, and the kernel of each op in its program."""

    def start(custom_ops="none", settings=None, **config):
        seen = {}

        def watched(lowering, program, original=lower.Lowering.lower):
            program = original(lowering, program)
            seen.update(report=lowering.report, kernels={call.site.op: call.kernel for call in program.calls})
            return program

        config |= {"custom_ops": custom_ops, "pass_config": UNFUSED, "cache_dir": tmp_path / "cache"}
        with monkeypatch.context() as patches:
            patches.setattr(lower.Lowering, "lower", watched)
            llm = make_llm(compilation_config=config, num_gpu_blocks_override=8, **settings or {})
        return llm, seen["report"], seen["kernels"]

    return start


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("stage", ["compiling", "loading", "running"])
def test_the_kernels_take_over(stage, start, monkeypatch, tmp_path, caplog):
    broken = failing(RuntimeError("planted"))
    builds = failing(inductor.CompileError("planted")) if stage == "compiling" else lambda *_: b"package"
    monkeypatch.setattr(inductor, "compile_package", builds)
    monkeypatch.setattr(lower, "_open", broken if stage == "loading" else lambda *_: broken)
    llm, report, kernels = start()
    on_kernels, _, expected = start("all")
    assert kernels == expected
    assert all(kernels[op].startswith("cpu_") for op in ("rms_norm", "rotary_embedding", "silu_and_mul"))
    assert (list(report.failures), report.num_compiled) == (PIECES, 0)
    assert all("planted" in reason for reason in report.failures.values())
    assert caplog.text.count("not compiled") == (len(PIECES) if stage == "compiling" else 1)
    assert not list((tmp_path / "cache").glob("*"))
    ids = random_ids(9)
    assert_logits_close(engine_logits(llm, ids, num_decoded=2), engine_logits(on_kernels, ids, num_decoded=2))
    with pytest.raises(SettingsError, match="planted"):
        start(mode="VLLM_COMPILE")


def test_a_kernel_that_is_turned_off_by_name_stays_off(start, monkeypatch):
    monkeypatch.setattr(inductor, "compile_package", failing(inductor.CompileError("planted")))
    _, _, kernels = start("none,-rms_norm", {"disabled_kernels": "cpu_silu_and_mul"})
    assert (kernels["rms_norm"], kernels["silu_and_mul"]) == ("reference", "reference")
    assert kernels["rotary_embedding"].startswith("cpu_")
