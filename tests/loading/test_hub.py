"""Models by hub name. The hub is a stand-in that fills a real cache folder."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from fuseplane.errors import CheckpointError
from support.requests import complete, greedy

NAME, COMMIT = "someone/tiny", "c0ffee" * 6 + "abcd"


def hub_error(kind):
    """The library's errors want an HTTP response, and the engine reads only their kind."""
    error = kind.__new__(kind)
    error.args = ("no connection",)
    return error


@pytest.fixture
def hub(monkeypatch, tiny_llama, tmp_path):
    class Hub:
        def __init__(self):
            self.asked, self.failure = [], None
            self.missing = hub_error(errors.RemoteEntryNotFoundError)

        def download(self, name, filename, revision, cache_dir):
            self.asked.append((filename, revision))
            if self.failure or not (tiny_llama / filename).exists():
                raise hub_error(self.failure) if self.failure else self.missing
            root = tmp_path / "models--someone--tiny"
            for folder in ("refs", f"snapshots/{COMMIT}"):
                (root / folder).mkdir(parents=True, exist_ok=True)
            (root / "refs/main").write_text(COMMIT)
            return str(shutil.copy(tiny_llama / filename, root / "snapshots" / COMMIT))

    stand_in = Hub()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", stand_in.download)
    return stand_in


def test_all_files_come_from_one_commit_and_then_open_without_a_network(make_llm, llm, hub, tmp_path):
    expected = complete(llm, "the cat", greedy())
    assert complete(make_llm(NAME, download_dir=tmp_path), "the cat", greedy()) == expected
    assert {revision for _, revision in hub.asked[1:]} == {COMMIT}
    hub.failure = errors.LocalEntryNotFoundError
    assert complete(make_llm(NAME, download_dir=tmp_path), "the cat", greedy()) == expected


@pytest.mark.parametrize(("status", "is_remembered"), [(404, True), (503, False)])
def test_a_mirror_is_asked_once_for_a_file_that_it_lacks(make_llm, hub, tmp_path, status, is_remembered):
    hub.missing = hub_error(errors.LocalEntryNotFoundError)
    hub.missing.__cause__ = OSError()
    hub.missing.__cause__.response = SimpleNamespace(status_code=status)
    make_llm(NAME, download_dir=tmp_path)
    hub.asked.clear()
    make_llm(NAME, download_dir=tmp_path)
    assert bool(hub.asked) != is_remembered


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (errors.GatedRepoError, "gated"),
        (errors.RevisionNotFoundError, "no revision v2"),
        (errors.LocalEntryNotFoundError, "network"),
        (OSError, "no connection"),
    ],
)
def test_the_hubs_refusals_are_explained(make_llm, hub, tmp_path, failure, cause):
    hub.failure = failure
    with pytest.raises(CheckpointError, match=f"{NAME} .*{cause}"):
        make_llm(NAME, revision="v2", download_dir=tmp_path)


def test_an_impossible_setting_fails_before_the_weights_download(make_llm, hub, tmp_path):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        make_llm(NAME, download_dir=tmp_path, gpu_memory_utilization=1e-6)
    assert not any("safetensors" in filename for filename, _ in hub.asked)
