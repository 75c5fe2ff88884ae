"""Only a report from real hardware, on the source as it is now, lifts a cell to "ran"."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from fuseplane.backend import Cell
from fuseplane.cli.matrix import support_matrix
from fuseplane.testing.outcome import Result
from fuseplane.testing.report import as_text, has_run, make_report
from fuseplane.testing.settings import CheckSettings
from fuseplane.testing.subject import Subject
from fuseplane_gpu import evidence
from fuseplane_gpu.triton_kernels import TRITON

CELL, KERNEL = ("fuse_norm_quant", "fp8_token", "cuda_sm90"), "triton_rms_norm_quant"
PASSED = Result("cell/fuse_norm_quant/fp8_token", "passed", details={"kernels": [KERNEL]})


@pytest.fixture
def keep(tmp_path, monkeypatch):
    """Keeps a made-up report of these results, and gives the GPU cells that the matrix then says have run."""
    monkeypatch.setattr(evidence, "REPORTS", tmp_path)

    def run(*results, emulated=False, pending=(), **device):
        subject = Subject(CheckSettings(platform="cuda_sm90", emulate="kernels"))
        subject.is_emulated, subject.device = emulated, replace(subject.device, **device)
        subject.cells = subject.plugins.collect("fuseplane_fusion_support", subject.device)
        (tmp_path / "card.json").write_text(as_text(make_report(subject, results, {}, 1, pending)))
        return ran()

    return run


def ran():
    return [(one.fusion, one.variant, one.platform) for one in support_matrix("cuda")[1] if one.evidence == "ran"]


def test_a_report_lifts_the_cells_that_passed_and_no_other(keep, command):
    assert keep(PASSED, Result("cell/fuse_norm_quant/fp8_static", "skipped")) == [CELL]
    assert "fp8_token [R]" in command("matrix", "--platform", "cuda_sm90").out


def test_what_lifts_nothing(keep, tmp_path):
    assert not keep(PASSED, emulated=True)
    assert not keep(PASSED, architecture="sm120")
    assert not keep(replace(PASSED, status="failed"))
    assert not keep(replace(PASSED, details={"kernels": ["another"]}))
    assert not keep(PASSED, Result(f"kernel/{KERNEL}/rms_norm_quant", "failed"))
    assert not keep(PASSED, pending=[f"kernel/{KERNEL}/rms_norm_quant"])
    assert keep(PASSED)
    report = json.loads((tmp_path / "card.json").read_text())
    for index, text in enumerate([json.dumps(report | {"emulated": True}), "{", "[]"]):
        (tmp_path / f"{index}.json").write_text(text)
    (tmp_path / "card.json").unlink()
    assert not ran()


def test_a_report_of_version_0_1_still_lifts_its_cells(tmp_path):
    shutil.copy(Path(__file__).with_name("report-0.1.0.json"), tmp_path)
    cell = Cell("fuse_rope_kvcache", kernel="cpu_rope_write_kv", reports=tmp_path, source=lambda: "bdc536cecc8c86d2")
    assert has_run(cell, "cpu")
    assert not has_run(replace(cell, source=lambda: "edited"), "cpu")


def test_an_edit_to_the_kernel_voids_its_report(keep, tmp_path):
    assert keep(PASSED)
    copy = replace(TRITON, folder=shutil.copytree(TRITON.folder, tmp_path / "copy"))
    subject = Subject(CheckSettings(platform="cuda_sm90", emulate="kernels"))
    (cell,) = (one for one in subject.cells if (one.flag, one.variant) == CELL[:2])
    for edited, is_kept in (("device/rope.py", True), ("device/norms.py", False)):
        with (copy.folder / edited).open("a") as file:
            file.write("pass\n")
        assert has_run(evidence.graded(cell, subject.device, [copy]), "cuda_sm90") == is_kept


def test_a_backend_cannot_just_say_so(install_backend):
    source = """
        @hookimpl
        def fuseplane_fusion_support(device):
            return [Cell("fuse_act_padding", evidence="ran")] if device.platform == "cpu" else None
    """
    install_backend("boastful", source)
    assert [one.evidence for one in support_matrix("cpu")[1] if one.fusion == "fuse_act_padding"] == ["planned"]
