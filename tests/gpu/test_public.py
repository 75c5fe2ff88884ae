"""`fuseplane_gpu` belongs to no vendor, and its guide shows the example as it is."""

import re
from pathlib import Path

from plugins.test_docs import INCLUDE, ROOT, assert_current, excerpt

import fuseplane_gpu
from fuseplane.plugins import Plugins

GUIDE = ROOT / "docs" / "triton-gpu.md"
VENDORS = re.compile(
    r"(?<![a-z])(cuda|nvidia|nvcc|[nr]ccl|cublas|cudnn|flashinfer|trtllm|amd|rocm|hip|aiter|intel(?!l)"
    r"|ampere|ada(?![a-z])|hopper|blackwell|[abh]\d00|mi\d\d\d|sm_?\d\d|gfx)",
    re.I,
)
THE_FIELDS_WORDS = re.compile(r"torch\.cuda|cuda[ _-]?graph", re.I)


def test_it_names_no_vendor():
    sources = sorted(Path(fuseplane_gpu.__file__).parent.rglob("*.py"))
    assert len(sources) > 30
    lines = (f"{path.name}: {line.strip()}" for path in sources for line in path.read_text().splitlines())
    assert not [line for line in lines if VENDORS.search(THE_FIELDS_WORDS.sub("", line))]


def test_the_guide_has_the_example_and_each_public_name():
    text, count = INCLUDE.subn(lambda it: it[1] + excerpt(it[2], it[3].split()) + it[4], GUIDE.read_text())
    assert count == 1
    assert_current(GUIDE, text)
    assert all(f"`{name}" in text for name in fuseplane_gpu.__all__)
    assert all(f"`triton_defaults.{name}(" in text for name in fuseplane_gpu.triton_defaults.__all__)


def test_only_a_gpu_device_gets_the_emulator():
    plugins = Plugins()
    assert plugins.first("fuseplane_emulator", plugins.choose_device("cpu", {})) is None
