"""The grade "bound": each adapter's calls fit the real FlashInfer, and the stand-in agrees with its references."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from nvidia.cases import CASES, run_case

from fuseplane.cli.matrix import support_matrix
from fuseplane_gpu import evidence
from fuseplane_gpu.flashinfer import ADAPTERS, MODULES
from support.vendors import vendor_folder

HERE = Path(__file__).parent


def held_to_the_real_one(calls, folder):
    torch.save(calls, folder / "calls")
    paths = os.pathsep.join(map(str, (vendor_folder(HERE / "flashinfer.txt"), HERE.parent)))
    environment = os.environ | {"PYTHONPATH": paths, "FLASHINFER_WORKSPACE_BASE": str(folder)}
    words = [sys.executable, "-P", HERE / "real.py", folder / "calls"]
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_every_call_binds_and_the_record_says_so(tmp_path):
    benches = [run_case(card, case) for cards, case in CASES.values() for card in cards]
    result = held_to_the_real_one([call for bench in benches for call in bench.calls], tmp_path)
    assert result.returncode == 0, result.stderr
    print(report := json.loads(result.stdout.splitlines()[-1]))
    assert report["version"] == "0.7.8"
    assert all(report["compared"].values())

    sources = "".join(path.read_text() for path in ADAPTERS.folder.glob("*.py"))
    named = set(re.findall(r"\b(?:_?flashinfer|_comm|_gemm|wrapper|package)\.(?:\w+\.)?(\w+)\(", sources))
    assert named <= {path.rpartition(".")[2] for path in report["bound"]}
    used = [one for bench in benches for one in bench.used]
    assert {name for name, *_ in used} == set(MODULES)

    copy = replace(ADAPTERS, folder=shutil.copytree(ADAPTERS.folder, tmp_path / "copy"))
    for package in (copy, ADAPTERS) if os.environ.get("FUSEPLANE_UPDATE_EVIDENCE") else (copy,):
        evidence.write(package, {evidence.BOUND: used})
    records = {(package.folder / "evidence.json").read_text() for package in (copy, ADAPTERS)}
    assert len(records) == 1, "the record is stale; run this test with FUSEPLANE_UPDATE_EVIDENCE=1"


@pytest.mark.slow
def test_a_call_in_another_order_does_not_bind(tmp_path):
    call = next(one for one in run_case("sm100", CASES["NVFP4 product"][1]).calls if one.path == "mm_fp4")
    a, b, a_scales, b_scales, *rest = call.args
    result = held_to_the_real_one([replace(call, args=(a, b, b_scales, a_scales, *rest))], tmp_path)
    assert "AssertionError: ('mm_fp4', 'a_descale')" in result.stderr


def test_every_cell_of_flashinfer_is_bound():
    cells = [one for one in support_matrix()[1] if one.kernel in MODULES]
    assert len(cells) == 8
    assert {one.evidence for one in cells} == {evidence.BOUND}
