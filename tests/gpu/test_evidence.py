"""The record claims only what passed, on the source as it is now."""

import shutil

import pytest
from gpu.cards import Card

from fuseplane_gpu.triton_kernels import evidence
from fuseplane_gpu.triton_kernels.evidence import COMPILED, INTERPRETED, PLANNED

SM89, SM90, GFX942 = (Card(architecture, "cpu", []).device for architecture in ("sm89", "sm90", "gfx942"))
NORM, ROPE = ("triton_rms_norm_quant", "fp8_token"), ("triton_qk_norm_rope", "16")


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(evidence.FOLDER, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    evidence.write({INTERPRETED: [(*NORM, SM90), (*ROPE, SM90)], COMPILED: [(*NORM, SM90), (*NORM, GFX942)]}, copy)
    return copy


def test_a_level_is_for_one_variant_and_card_and_needs_the_one_below(folder):
    assert [evidence.level(*NORM, device, folder) for device in (SM90, SM89, GFX942)] == [
        COMPILED,
        INTERPRETED,
        PLANNED,
    ]
    assert evidence.level(NORM[0], "fp8_group", SM90, folder) == PLANNED
    assert evidence.level("aiter_rms_norm_quant", "fp8_token", SM90, folder) == PLANNED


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
def test_an_edit_drops_the_kernels_that_it_touches(folder, edited, expected):
    with (folder / edited).open("a") as file:
        file.write("pass\n")
    assert [evidence.level(*one, SM90, folder) for one in (NORM, ROPE)] == expected
