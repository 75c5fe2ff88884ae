"""What is public keeps working. interface.json is the record of it."""

import ast
import json
import os
import re
from abc import ABC, abstractmethod
from dataclasses import make_dataclass
from importlib import import_module
from pathlib import Path

import pytest
from plugins.surface import MODULES, breaks, describe, surface

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("interface.json")


def test_the_public_interface_is_as_recorded():
    current, is_updating = surface(), os.environ.get("FUSEPLANE_UPDATE_DOCS")
    recorded = {} if is_updating and not RECORD.exists() else json.loads(RECORD.read_text())
    broken = "\n".join(breaks(recorded, current))
    assert not broken, f"these changes break users; undo them:\n{broken}"
    if is_updating:
        lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(current.items()))
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        added = [name for name, facts in current.items() if name not in recorded or set(facts) != set(recorded[name])]
        assert not added, f"{added} are new or have grown; if that is for good, run this with FUSEPLANE_UPDATE_DOCS=1"


def cache(*abstract):
    methods = {name: abstractmethod(lambda self: None) for name in abstract}
    return type("Cache", (ABC,), methods | {"__module__": __name__})


@pytest.mark.parametrize(
    ("before", "after", "is_break"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2: 0, False),
        (lambda a, b: 0, lambda a, b=1: 0, False),
        (lambda *, a: 0, lambda a: 0, False),
        (lambda a, b=1: 0, lambda a: 0, True),
        (lambda a, b=1: 0, lambda a, c=1: 0, True),
        (lambda a, b=1: 0, lambda a, b=2: 0, True),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, True),
        (lambda a: 0, lambda a, b: 0, True),
        (make_dataclass("A", ["x"]), make_dataclass("A", ["x", ("y", int, 0)]), False),
        (make_dataclass("A", ["x", "y"]), make_dataclass("A", ["y", "x"]), True),
        (cache("write"), cache("write", "erase"), True),
        (cache("write"), cache(), True),
    ],
)
def test_a_break_is_told_from_an_addition(before, after, is_break):
    assert any(breaks(describe("it", before), describe("it", after))) == is_break


def test_the_guide_lists_the_public_modules():
    listed = re.findall(r"^\| `(fuseplane(?:\.\w+)?)` \|", (ROOT / "docs" / "backends.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(MODULES)


def test_the_examples_use_only_what_is_public():
    files = [*ROOT.glob("examples/**/*.py"), *ROOT.glob("tests/plugins/samples/*.py"), *ROOT.glob("core/**/*.py.in")]
    assert len(files) > 10
    for file in files:
        for node in ast.walk(ast.parse(file.read_text().replace("@package@", "it").replace("@interface@", "1"))):
            if isinstance(node, ast.Import):
                assert not any(one.name.startswith("fuseplane.") for one in node.names), file
            elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "fuseplane":
                assert node.module in MODULES, file
                names = {one.name for one in node.names if f"{node.module}.{one.name}" not in MODULES}
                assert names <= set(import_module(node.module).__all__), file
