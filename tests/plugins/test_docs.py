"""The pages that are made from code. FUSEPLANE_UPDATE_DOCS=1 rewrites them."""

import ast
import inspect
import os
import re
from pathlib import Path

import pytest
from plugins.surface import choices, fields_of, hookspecs, settings_models

from fuseplane import ops

ROOT = Path(__file__).parents[2]
# <!-- include PATH [NAME...] -->, then a block of code: the file, or the statements in it that define those names.
INCLUDE = re.compile(r"(?s)(<!-- include (\S+)([^>]*) -->\n```\w+\n).*?(```\n)")


def assert_current(page, text):
    if os.environ.get("FUSEPLANE_UPDATE_DOCS"):
        page.write_text(text)
    assert page.read_text() == text, f"{page.name} is stale; run this test with FUSEPLANE_UPDATE_DOCS=1"


def excerpt(path, names):
    source = (ROOT / path).read_text()
    if not names:
        return source
    lines, parts = source.splitlines(keepends=True), {}
    for node in ast.parse(source).body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)
        first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
        parts[name] = "".join(lines[first - 1 : node.end_lineno])
    return "\n".join(parts[name] for name in names)


@pytest.mark.parametrize("name", ["backends.md", "whole-step.md"])
def test_the_guides_code_is_that_of_the_examples(name):
    page = ROOT / "docs" / name
    text, count = INCLUDE.subn(lambda it: it[1] + excerpt(it[2], it[3].split()) + it[4], page.read_text())
    assert count == text.count("```python") + text.count("```toml") > 0
    assert_current(page, text)


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def first_paragraph(value):
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    return f"`{name}({', '.join(str(one.replace(annotation=one.empty)) for one in parameters)})`"


def hook_rows():
    for name, hook in hookspecs().items():
        returns = hook.__annotations__["return"].removesuffix(" | None")
        yield call(name, hook), f"`{returns}`", first_paragraph(hook)


def setting_rows(model):
    for name, field in fields_of(model):
        if name == "fit_max_model_len":  # max_model_len sets it
            continue
        default = getattr(field.default, "name", field.default)
        is_unset = field.default_factory or default in (None, [], {})
        shown = "required" if field.is_required() else "" if is_unset else f"`{default}`"
        values = ", ".join(f"`{one}`" for one in choices(field.annotation))
        yield f"`{name}`", shown, (field.description or "") + (f" ({values})" if values else "")


def op_lines(is_wanted):
    found = {name: op for name in ops.__all__ if isinstance(op := getattr(ops, name), ops.Op) and is_wanted(op)}
    lines = (f"- {call(name, op.reference)}: {first_paragraph(op.reference)}" for name, op in found.items())
    return "".join(f"{line.removesuffix(': ')}\n" for line in lines)


def test_the_reference_is_current():
    sections = [
        "# Reference\n\nMade from the code: `FUSEPLANE_UPDATE_DOCS=1 pytest tests/plugins/test_docs.py` rewrites it.\n",
        "## Settings\n\nA setting is a keyword in Python, and a flag with hyphens. `--help` gives each number's range. "
        "Where a level or a platform\nchanges a default, `fuseplane explain` shows the value and its origin.\n",
    ]
    for title, model in settings_models().items():
        sections += [f"### {title}\n", table(("setting", "default", "meaning"), setting_rows(model))]
    sections += [
        "## Hooks\n\nAny may be left out, or return `None`. Sequences and mappings are gathered from every plugin, and "
        "otherwise the first answer\nholds. [Writing a backend](backends.md) shows them in use.\n",
        table(("hook", "returns", "meaning"), hook_rows()),
        "## Ops\n\nEach op's reference, in [`fuseplane.ops`](../core/fuseplane/ops), defines its arithmetic and gives "
        "its shapes.\n",
        "### Plain ops\n",
        op_lines(lambda op: op.is_plain and not op.is_fused),
        "### Fused ops\n",
        op_lines(lambda op: op.is_fused),
        "### Other ops\n",
        op_lines(lambda op: not op.is_plain and not op.is_fused),
    ]
    assert_current(ROOT / "docs" / "reference.md", "\n".join(sections))
