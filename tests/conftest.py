import gc
import signal

import pytest

pytest.register_assert_rewrite("support")

from support.logits import load_reference  # noqa: E402
from support.models import SMOLLM2, llama_config, save_model  # noqa: E402

pytest_plugins = ["support.commands", "support.jobs", "support.plugins"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked slow")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would its children. Several tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    gc.unfreeze()  # frozen objects outlive the interpreter, and Triton's bindings report each as a leak


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full") and not config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a float32 Llama with `support.tokenizer`. To change it, use `copy_model`."""
    folder = save_model(llama_config(), tmp_path_factory.mktemp("tiny-llama"))
    # Closing an LLM collects garbage, which would otherwise walk all of torch and transformers each time.
    gc.collect()
    gc.freeze()
    return folder


@pytest.fixture(scope="session")
def tiny_reference(tiny_llama):
    return load_reference(tiny_llama)


@pytest.fixture(scope="session")
def smollm2():
    """The hub name of a real model, which is downloaded on first use."""
    return SMOLLM2


@pytest.fixture
def make_llm(tiny_llama):
    """`LLM`, of the tiny Llama unless another model is given. Each is closed after the test."""
    from fuseplane import LLM

    made = []

    def make(model=tiny_llama, **settings):
        made.append(LLM(model, **settings))
        return made[-1]

    yield make
    for llm in made:
        llm.close()


@pytest.fixture
def llm(make_llm):
    return make_llm()
