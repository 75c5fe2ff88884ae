"""Whole models on each instruction set, the choice between the sets, and life without them."""

import importlib
import shutil

import pytest
import torch

from fuseplane.errors import SettingsError
from fuseplane_cpu import build, library
from support.cache import poison_free_blocks
from support.families import family_config
from support.logits import assert_logits_close, engine_logits, mean_kl, random_ids, transformers_logits
from support.models import save_model
from support.native import emulating

IDS = random_ids(280)
REAL = library.runnable_isas()


def on(isa, **more):
    return {"additional_config": {"cpu": {"isa": isa, **more}}, "num_gpu_blocks_override": 40}


def test_a_model_agrees_with_transformers(make_llm, tiny_llama, tiny_reference, isa, dtype):
    llm, truth = make_llm(dtype=dtype, **on(isa)), transformers_logits(tiny_reference, IDS)
    poison_free_blocks(llm)
    logits = engine_logits(llm, IDS, num_decoded=30)
    if dtype == torch.float32:
        assert_logits_close(logits, truth)
    else:
        assert mean_kl(logits, truth) <= 1.5 * mean_kl(transformers_logits(tiny_llama, IDS, dtype), truth)


def test_neither_threads_nor_chunks_change_a_bit(make_llm, isa, dtype):
    alone = engine_logits(make_llm(dtype=dtype, **on(isa, num_threads=1)), IDS)
    shared = make_llm(dtype=dtype, max_num_batched_tokens=101, **on(isa, num_threads=3))
    assert torch.equal(engine_logits(shared, IDS, num_decoded=2), alone)


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_nor_do_they_with_windows_or_recurrent_state(make_llm, tmp_path, family):
    folder = save_model(family_config(family), tmp_path)
    alone = engine_logits(make_llm(folder, dtype="bfloat16", **on(REAL[-1], num_threads=1)), IDS)
    shared = make_llm(folder, dtype="bfloat16", max_num_batched_tokens=101, **on(REAL[-1], num_threads=3))
    assert torch.equal(engine_logits(shared, IDS, num_decoded=2), alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", [isa for isa in REAL if isa in build.X86_FLAGS])
def test_the_emulation_gives_the_real_instructions_bits(make_llm, request, name, dtype):
    real = engine_logits(make_llm(dtype=dtype, **on(name)), IDS)
    with emulating(name, request.config.cache):
        assert torch.equal(engine_logits(make_llm(dtype=dtype, **on(name)), IDS), real)


def test_the_default_is_the_fastest_set_replayed_with_no_python_between_kernels(llm):
    assert llm.engine.core.plan.selector.device.architecture == REAL[-1]
    assert all(name.startswith("cpu_") for name in llm.engine.core.plan.kernel_counts())
    assert len(llm.engine.core.runner.replay.segments) == 1


def test_a_set_that_the_processor_lacks_is_refused(make_llm, monkeypatch):
    monkeypatch.setattr(importlib.import_module("fuseplane_cpu.probe"), "runnable_isas", lambda: ["portable"])
    with pytest.raises(SettingsError, match=r"cannot run isa=avx2.*portable"):
        make_llm(**on("avx2"))


@pytest.mark.parametrize(("fault", "cause"), [("missing", "not built"), ("damaged", "not load"), ("stale", "sources")])
def test_without_native_kernels_it_says_so_and_runs_on_pytorch(
    make_llm, tiny_reference, tmp_path, monkeypatch, caplog, fault, cause
):
    if fault == "stale":
        monkeypatch.setattr(library, "source_digest", lambda: "other")
    else:
        monkeypatch.setattr(library, "FOLDER", tmp_path)
    if fault == "damaged":
        (tmp_path / build.library_name("portable")).write_text("not a library")
    llm = make_llm()
    assert any(cause in line and "PyTorch" in line and "compiler" in line for line in caplog.messages)
    assert not any(name.startswith("cpu_") for name in llm.engine.core.plan.kernel_counts())
    assert_logits_close(engine_logits(llm, IDS[:30], num_decoded=5), transformers_logits(tiny_reference, IDS[:30]))
    with pytest.raises(SettingsError, match=cause):
        make_llm(**on("portable"))


@pytest.mark.skipif(len(REAL) == 1, reason="this processor runs only the portable kernels")
def test_without_the_fastest_set_it_says_so_and_takes_another(make_llm, tmp_path, monkeypatch, caplog):
    shutil.copy(library.FOLDER / build.library_name("portable"), tmp_path)
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert make_llm().engine.core.plan.selector.device.architecture == "portable"
    assert f"the {REAL[-1]} kernels were not built" in caplog.text
