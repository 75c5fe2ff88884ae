import pytest

from fuseplane import LLM


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama) as made:
        yield made
