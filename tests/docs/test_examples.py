"""The commands and programs of the README and the manual, run as they are written, but on the tiny model."""

import re
import shlex
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from fuseplane.cli import make_parser
from support.models import SMOLLM2
from support.serving import Served

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", {}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", {"num_labels": 1}),
}
# These need what no test has, or what the test in brackets sets up. Here their flags are only read.
ONLY_PARSED = re.compile(
    r"--platform (cuda|rocm)(?!.*--emulate)(?!_)"  # a GPU
    r"|--platform acme|new-backend"  # [plugins/test_new_backend.py]
    r"|-backend ray"  # [parallel/test_ray.py]
    r"|--platform jax"  # [examples/test_examples.py]
)


def blocks(language):
    for page in PAGES:
        for text in re.findall(rf"(?s)(?<!-->)\n```{language}\n(.*?)```", page.read_text()):
            yield page.name, text


def commands():
    for page, text in blocks("sh"):
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["fuseplane"]:
                yield page, words[1:]


def marks(words):
    if "--emulate=kernels" in words:
        return [pytest.mark.slow, pytest.mark.job("rocm_aiter" if "rocm" in words else "cuda_sm90")]
    return [pytest.mark.slow] if {"check", "serve", "-tp"} & {*words} else []


@pytest.fixture
def on_tiny(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: re.sub(rf"{SMOLLM2}|^MODEL$", str(tiny_llama), text)


@pytest.fixture(scope="module")
def served():
    """One server for each distinct command, since the pages' clients talk to the servers that the pages start."""
    with ExitStack() as stack:
        yield cache(lambda *words: stack.enter_context(Served(*words)))


@pytest.mark.parametrize(
    "words", [pytest.param(words, id=f"{page}: {' '.join(words)}", marks=marks(words)) for page, words in commands()]
)
def test_a_command(words, on_tiny, command, tiny_llama, served):
    words = list(map(on_tiny, words))
    if words[0] != "explain" and ONLY_PARSED.search(" ".join(words)):
        assert make_parser().parse_args(words).run
    elif words[0] == "serve":
        assert served(*words[1:]).ask("/v1/completions", {"prompt": "the"}).status == 200
    elif words[:2] == ["bench", "serve"]:
        assert command(*words, "--port", served(str(tiny_llama)).port, "--random-output-len", 4).status == 0
    else:
        if words[0] == "run-batch":
            Path("requests.jsonl").write_text(dict(blocks("json"))["batch.md"])
        briefly = {"generate": ["--max-tokens", 2], "check": ["--list"]}.get(words[0], [])
        result = command(*words, *briefly, stdin=b"the cat")
        assert result.status == 0, result.err


@pytest.mark.parametrize(
    "text", [pytest.param(text, id=page) for page, text in blocks("python") if re.search(r"LLM\(", text)]
)
def test_a_program(text, on_tiny, tmp_path):
    for index, (name, (class_name, sizes)) in enumerate(ENCODERS.items()):
        if name in text:
            from support.pooling import save  # it imports transformers

            save(folder := tmp_path / str(index), class_name, **sizes)
            text = text.replace(name, str(folder))
    names = {}
    exec(on_tiny(text), names)
    assert "LLM" in names or "AsyncLLM" in names
    for name in {"llm", "reranker"} & {*names}:
        names[name].close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [pytest.param(text, id=page) for page, text in blocks("python") if re.search(r"(OpenAI|Anthropic)\(", text)]
)
def test_a_client_of_the_server(text, tiny_llama, served, capsys):
    server = served(str(tiny_llama), "--served-model-name", "smol")
    exec(text.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
