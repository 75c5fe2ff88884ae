"""Repacked weights on disk: a later start maps them, and is never given stale or damaged ones."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseplane.loading import weight_cache
from fuseplane.loading.sources import CheckpointSource
from fuseplane.plugins import Plugins
from support.gguf_families import extract
from support.gguf_files import Gguf
from support.logits import engine_logits, random_ids
from support.models import copy_model

IDS = random_ids(20)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEPLANE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(weight_cache, "SETTLE_SECONDS", 0)
    return tmp_path / "cache/weights"


@pytest.fixture
def start(make_llm, folder, monkeypatch):
    """Starts an engine and waits for its writer. The result says whether a linear weight came from the checkpoint."""
    reads, read = [], CheckpointSource.linear
    monkeypatch.setattr(CheckpointSource, "linear", lambda self, weight: reads.append(weight) or read(self, weight))

    def start(*model, **settings):
        reads.clear()
        llm = make_llm(*model, num_gpu_blocks_override=16, **settings)
        for thread in threading.enumerate():
            if thread.name == "fuseplane-weight-cache":
                thread.join()
        return SimpleNamespace(llm=llm, logits=engine_logits(llm, IDS), is_mapped=not reads)

    return start


def test_each_layout_is_mapped_by_its_second_start_and_gives_the_same_bits(start, folder):
    layouts = [{}, {"dtype": "bfloat16"}, *({"dtype": "bfloat16", "quantization": q} for q in ("int4", "int8", "fp8"))]
    cold = [start(**layout) for layout in layouts]
    warm = [start(**layout, max_num_seqs=3, skip_tokenizer_init=True) for layout in layouts]
    assert [one.is_mapped for one in cold + warm] == [False] * len(layouts) + [True] * len(layouts)
    assert all(torch.equal(first.logits, second.logits) for first, second in zip(cold, warm, strict=True))
    assert len(list(folder.iterdir())) == len(layouts)


def test_a_checkpoint_that_changed_but_kept_its_size_and_time_is_read_again(start, folder, tiny_llama, tmp_path):
    model = copy_model(tiny_llama, tmp_path / "model")
    path, before = model / "model.safetensors", start(model)
    status, tensors = path.stat(), {name: one.clone() for name, one in load_file(path).items()}
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2
    save_file(tensors, tmp_path / "edited", {"format": "pt"})
    path.write_bytes((tmp_path / "edited").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    after = start(model)
    assert not after.is_mapped and not torch.equal(after.logits, before.logits)
    assert torch.equal(start(model).logits, after.logits)
    assert len(list(folder.iterdir())) == 1


def test_other_kernels_repack_while_an_engine_keeps_the_file_that_it_mapped(start, monkeypatch):
    first, running = start(), start()
    monkeypatch.setattr(Plugins, "fingerprint", lambda _: {"cpu": "edited"})
    assert running.is_mapped and not start().is_mapped and start().is_mapped
    assert torch.equal(engine_logits(running.llm, random_ids(20)), first.logits)


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place:][1:]


def test_a_damaged_file_is_rebuilt(start, folder, caplog):
    expected = start().logits
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], *(flipped(whole, place) for place in (5, -40, -10, -1))):
        path.unlink()
        path.write_bytes(damaged)
        caplog.clear()
        again = start()
        assert not again.is_mapped and torch.equal(again.logits, expected) and "is damaged" in caplog.text
        assert path.read_bytes() == whole


def test_the_least_recently_used_makes_room(start, folder):
    start(dtype="bfloat16")
    (first,) = folder.iterdir()
    limit = {"weight_cache_space": 2.1 * first.stat().st_size / (1 << 30)}
    start(dtype="float16", **limit)
    assert start(dtype="bfloat16", **limit).is_mapped
    start(dtype="bfloat16", quantization="int8", **limit)
    assert len(list(folder.iterdir())) == 2 and first.exists()


@pytest.mark.parametrize("why", ["off", "over the limit", "dummy", "just written", "little free space", "full disk"])
def test_nothing_is_left_where_weights_cannot_or_must_not_be_kept(start, folder, monkeypatch, caplog, why):
    def fill(file, *_):
        file.write(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if why == "just written":
        monkeypatch.setattr(weight_cache, "SETTLE_SECONDS", 1e6)
    elif why == "little free space":
        monkeypatch.setattr(weight_cache.shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1000))
    elif why == "full disk":
        monkeypatch.setattr(weight_cache, "write_tensor_file", fill)
    settings = {
        "off": {"weight_cache_space": 0},
        "over the limit": {"weight_cache_space": 1e-6},
        "dummy": {"load_format": "dummy"},
    }
    assert start(**settings.get(why, {})).logits.isfinite().all()
    assert not list(folder.glob("*"))
    assert ("No space left" in caplog.text) == (why == "full disk")


KILLED_WRITER = """
import os, signal, sys
from fuseplane import LLM
from fuseplane.loading import weight_cache
weight_cache.SMALLEST_BYTES, weight_cache.SETTLE_SECONDS = 1, 0
def write(file, *_):
    file.write(b"part")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
weight_cache.write_tensor_file = write
LLM(sys.argv[1])
"""


@pytest.mark.slow
def test_what_a_killed_writer_left_is_removed_and_a_live_one_s_is_not(start, folder, tiny_llama):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tiny_llama]).returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".partial"]
    with (folder / "live.partial").open("wb", buffering=0) as live:
        fcntl.flock(live, fcntl.LOCK_EX)
        live.write(b"part")
        assert not start().is_mapped and start().is_mapped
    assert list(folder.glob("*.partial")) == [folder / "live.partial"]


def test_a_later_part_of_a_gguf_file_that_changed_is_read_again(start, tmp_path):
    file = Gguf(extract(tmp_path / "converted") / "mistral.gguf").quantized(lambda _: "Q8_0")
    first = file.save(tmp_path / "m.gguf", split_max_tensors=11)
    before = start(first)
    assert start(first).is_mapped
    file.tensors["blk.1.attn_q.weight"] = file.tensors["blk.0.attn_q.weight"]
    second = first.name.replace("00001", "00002")
    file.save(tmp_path / "edited/m.gguf", split_max_tensors=11).with_name(second).replace(tmp_path / second)
    after = start(first)
    assert not after.is_mapped and not torch.equal(after.logits, before.logits)
