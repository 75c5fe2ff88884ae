"""Models by hub name, through the real client, from a hub on loopback."""

import functools
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError
from fuseplane.explain.report import explain
from fuseplane.loading.files import open_model
from support.gguf_families import extract
from support.gguf_files import Gguf
from support.mock_hub import NAME, MockHub
from support.models import copy_model, llama_config, save_model
from support.requests import complete, greedy

GENERATION, END = "generation_config.json", 6


@pytest.fixture
def hub(monkeypatch, tiny_llama, tmp_path):
    with MockHub() as server:
        server.publish(copy_model(tiny_llama, tmp_path / "first", generation_config={"eos_token_id": END}))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # The client waits between its retries.
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def start(hub, make_llm, tmp_path):
    return functools.partial(make_llm, NAME, download_dir=tmp_path / "cache", num_gpu_blocks_override=32)


def answer(llm):
    return complete(llm, "the cat", greedy()).token_ids, llm.engine.model.eos_token_ids


def test_a_warm_start_asks_once_and_a_commit_asks_nothing(hub, start):
    expected = answer(start())
    assert END in expected[1]
    hub.requests.clear()
    assert answer(start()) == expected
    assert answer(start(revision=hub.revisions["main"][0])) == expected
    assert hub.requests == [("HEAD", "config.json")]


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_warm_start_from_a_mirror_downloads_nothing(hub, start, has_listing):
    hub.is_mirror, hub.has_listing = True, has_listing
    expected = answer(start())
    hub.requests.clear()
    assert answer(start()) == expected
    assert all(method == "HEAD" for method, filename in hub.requests if filename)


@pytest.mark.parametrize("revision", [None, pytest.param("main", marks=pytest.mark.slow)])
def test_a_branch_that_has_moved(hub, start, make_llm, tmp_path, revision):
    old, (commit, _) = answer(start(revision=revision)), hub.revisions["main"]
    folder = save_model(llama_config(), tmp_path / "second", seed=1)
    hub.publish(folder)
    new = answer(make_llm(folder, num_gpu_blocks_override=32))
    assert answer(start(revision=revision)) == new != old
    hub.is_reachable = False
    assert answer(start(revision=revision)) == new
    assert answer(start(revision=commit)) == old


def test_all_files_come_from_one_commit(hub, start, make_llm, tmp_path, monkeypatch):
    expected = answer(make_llm(hub.revisions["main"][1], num_gpu_blocks_override=32))
    folder, download = save_model(llama_config(), tmp_path / "second", seed=1), huggingface_hub.hf_hub_download

    def download_and_move(*arguments, **options):
        path = download(*arguments, **options)
        hub.publish(folder)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_and_move)
    assert answer(start()) == expected


@pytest.mark.parametrize(("is_mirror", "hidden_act"), [(False, "gelu"), (True, "silu")])
def test_a_warm_cache_needs_no_network(hub, start, monkeypatch, is_mirror, hidden_act):
    hub.is_mirror, start = is_mirror, functools.partial(start, hf_overrides={"hidden_act": hidden_act})
    expected = answer(start())
    hub.is_reachable = False
    hub.requests.clear()
    assert answer(start()) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(start()) == expected
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    "status", [403, pytest.param(429, marks=pytest.mark.slow), pytest.param(503, marks=pytest.mark.slow)]
)
def test_a_warm_cache_outlasts_a_hub_that_fails(hub, start, caplog, status):
    expected = answer(start())
    hub.failure = (status,)
    assert answer(start()) == expected
    assert f"status was {status}" in caplog.text


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (403, "403.*token"),
        (404, "lists it.*404"),
        pytest.param(429, "429.*later", marks=pytest.mark.slow),
        pytest.param(503, "503.*later", marks=pytest.mark.slow),
    ],
)
def test_a_file_that_does_not_download_is_an_error_and_is_not_remembered(hub, start, tmp_path, status, cause):
    hub.failures[GENERATION] = [status] * 100
    with pytest.raises(CheckpointError, match=f"{GENERATION} did not download.*{cause}"):
        start()
    assert not list(tmp_path.glob(f"cache/**/{GENERATION}"))
    hub.failures.clear()
    assert END in start().engine.model.eos_token_ids


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_single_404_loses_nothing(hub, start, has_listing):
    hub.failures[GENERATION], hub.has_listing = [404], has_listing
    assert END in start().engine.model.eos_token_ids
    assert not hub.failures[GENERATION]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [((404, "RepoNotFound"), "neither a folder nor a model"), ((403, "GatedRepo"), "gated"), (None, "no revision v2")],
)
def test_the_hubs_refusals_are_explained(hub, start, failure, cause):
    hub.failure = failure
    with pytest.raises(CheckpointError, match=f"{NAME} .*{cause}"):
        start(revision="v2")


def test_a_cold_cache_without_a_network(hub, start, monkeypatch):
    hub.is_reachable = False
    with pytest.raises(CheckpointError, match="check the name and the network"):
        start()
    assert len(hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="unset HF_HUB_OFFLINE"):
        start()


def test_an_absent_file_does_not_hold_a_mirror_at_an_old_commit(hub, tiny_llama, tmp_path):
    hub.is_mirror = True
    open_model(NAME, download_dir=tmp_path / "cache").find("config.json")
    commit = hub.publish(copy_model(tiny_llama, tmp_path / "second"))
    files = open_model(NAME, download_dir=tmp_path / "cache")
    assert files.find("absent.json") is None
    assert files.find("config.json") and files.revision == commit
    hub.is_reachable = False
    assert open_model(NAME, download_dir=tmp_path / "cache").names() == ["config.json"]


def test_an_impossible_setting_fails_before_the_weights_download(hub, start):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        start(gpu_memory_utilization=1e-6)
    assert ("GET", "model.safetensors") not in hub.requests


def test_explain_downloads_no_weights(hub, tiny_llama, tmp_path):
    """A start would need them, to decide the type and the tie."""
    hub.publish(copy_model(tiny_llama, tmp_path / "open", config={"dtype": None, "tie_word_embeddings": True}))
    explain(EngineSettings(model=NAME, download_dir=tmp_path / "cache"))
    assert ("GET", "config.json") in hub.requests
    assert ("GET", "model.safetensors") not in hub.requests


def test_a_gguf_file_by_its_type(hub, make_llm, tmp_path):
    file, folder = Gguf(extract(tmp_path / "converted") / "mistral.gguf"), tmp_path / "published"
    file.save(folder / "tiny-F32.gguf")
    first = file.quantized(lambda _: "Q8_0").save(folder / "tiny-Q8_0.gguf", split_max_tensors=11)
    hub.publish(folder)
    start = functools.partial(make_llm, download_dir=tmp_path / "cache", num_gpu_blocks_override=32)
    expected = answer(start(f"{NAME}:q8_0"))
    assert expected == answer(start(first))
    assert {name for method, name in hub.requests if method == "GET" and name} == {
        path.name for path in folder.glob("*Q8_0*")
    }
    hub.requests.clear()
    assert answer(start(f"{NAME}:Q8_0")) == expected
    assert hub.requests == [("HEAD", first.name)]
    with pytest.raises(CheckpointError, match=r"no file of type Q4_K_M; choose from .*tiny-F32\.gguf"):
        start(f"{NAME}:Q4_K_M")
    with pytest.raises(CheckpointError, match="neither a folder nor a model on the hub"):
        start("someone/else:Q8_0")
    hub.is_reachable = False
    assert answer(start(f"{NAME}:Q8_0")) == expected
