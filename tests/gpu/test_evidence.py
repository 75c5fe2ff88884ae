"""The record claims only what passed, on the source as it is now."""

import shutil
from dataclasses import replace

import pytest
from gpu.cards import Card

from fuseplane_gpu import evidence
from fuseplane_gpu.evidence import COMPILED, INTERPRETED, PLANNED
from fuseplane_gpu.triton_kernels import TRITON

SM89, SM90, GFX942 = (Card(architecture, "cpu", []).device for architecture in ("sm89", "sm90", "gfx942"))
NORM, ROPE = ("triton_rms_norm_quant", "fp8_token"), ("triton_qk_norm_rope", "16")


@pytest.fixture
def package(tmp_path):
    copy = replace(TRITON, folder=tmp_path / "copy")
    shutil.copytree(TRITON.folder, copy.folder, ignore=shutil.ignore_patterns("__pycache__"))
    evidence.write(copy, {INTERPRETED: [(*NORM, SM90), (*ROPE, SM90)], COMPILED: [(*NORM, SM90), (*NORM, GFX942)]})
    return copy


def test_a_level_is_for_one_variant_and_card_and_needs_the_one_below(package):
    assert [evidence.level(package, *NORM, device) for device in (SM90, SM89, GFX942)] == [
        COMPILED,
        INTERPRETED,
        PLANNED,
    ]
    assert evidence.level(package, NORM[0], "fp8_group", SM90) == PLANNED
    assert evidence.level(package, "aiter_rms_norm_quant", "fp8_token", SM90) == PLANNED


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ("norms.py", [PLANNED, INTERPRETED]),
        ("device/rope.py", [COMPILED, PLANNED]),
        ("device/numbers.py", [PLANNED, PLANNED]),
        ("device/products.py", [COMPILED, INTERPRETED]),
        ("evidence.json", [PLANNED, PLANNED]),
    ],
)
def test_an_edit_drops_the_kernels_that_it_touches(package, edited, expected):
    with (package.folder / edited).open("a") as file:
        file.write("pass\n")
    assert [evidence.level(package, *one, SM90) for one in (NORM, ROPE)] == expected
