"""The pages that are made from code. FUSEPLANE_UPDATE_DOCS=1 rewrites them."""

import ast
import inspect
import os
import re
from pathlib import Path

import pytest
from plugins.surface import choices, fields_of, hookspecs, settings_models

from fuseplane import backend, ops
from fuseplane.config.flags import stated_range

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
        asked = "until one answers" if hook.fuseplane_spec["firstresult"] else "all"
        returns = hook.__annotations__["return"].removesuffix(" | None")
        yield call(name, hook), f"`{returns}`", asked, first_paragraph(hook)


def setting_rows(model):
    for name, field in fields_of(model):
        if name == "fit_max_model_len":  # max_model_len sets it
            continue
        default = getattr(field.default, "name", field.default)
        shown = "required" if field.is_required() else "" if field.default_factory else f"`{default}`"
        values = ", ".join(f"`{one}`" for one in choices(field.annotation)) or stated_range(field)
        yield f"`{name}`", shown, values, field.description or ""


def op_rows():
    for name in ops.__all__:
        if isinstance(op := getattr(ops, name), ops.Op):
            kind = "fused" if op.is_fused else "view" if op.is_view else "plain" if op.is_plain else ""
            yield call(name, op.reference), kind, " ".join((inspect.getdoc(op.reference) or "").split())


def outline(kind):
    """A class's source, with its comments, and without its private or implemented parts."""
    source = inspect.getsource(kind)
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body[0].body):
        if isinstance(node, ast.FunctionDef) and node.name != "__init__":
            if node.name.startswith("_") and node.name != "__call__":
                del lines[min(one.lineno for one in (node, *node.decorator_list)) - 2 : node.end_lineno]
            elif ast.get_docstring(node):
                del lines[node.body[0].end_lineno : node.end_lineno]
            elif not lines[node.body[0].lineno - 1].endswith("..."):
                lines[node.body[0].lineno - 1 : node.end_lineno] = ["        ..."]
    return "\n".join(lines) + "\n"


def test_the_types_are_current():
    kinds = [one for name in backend.__all__ if inspect.isclass(one := getattr(backend, name))]
    own = [kind for kind in kinds if kind.__module__.startswith("fuseplane.backend.")]
    sections = [
        "# The backend interface's types\n\nThe classes of `fuseplane.backend`, made from the code as "
        "[Reference](reference.md) is.\n",
        *(f"## {kind.__name__}\n\n```python\n{outline(kind)}```\n" for kind in own),
    ]
    assert_current(ROOT / "docs" / "types.md", "\n".join(sections))


def test_the_reference_is_current():
    sections = [
        "# Reference\n\nMade from the code: `FUSEPLANE_UPDATE_DOCS=1 pytest tests/plugins/test_docs.py` rewrites it.\n",
        "## Hooks\n\nAny may be left out, or return `None`. [Writing a backend](backends.md) shows them in use.\n",
        table(("hook", "returns", "plugins asked", "meaning"), hook_rows()),
        "## Settings\n\nA setting is a keyword in Python, and a flag with hyphens. Where a level or a platform changes "
        "a default,\n`fuseplane explain` shows the value and its origin.\n",
    ]
    for title, model in settings_models().items():
        sections += [f"### {title}\n", table(("setting", "default", "values", "meaning"), setting_rows(model))]
    sections += [
        "## Ops\n\nEach op's reference, in `fuseplane.ops`, defines its arithmetic. `custom_ops` governs the plain "
        "ones.\n",
        table(("op", "kind", "meaning"), op_rows()),
    ]
    assert_current(ROOT / "docs" / "reference.md", "\n".join(sections))
