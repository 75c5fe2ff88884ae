"""Folders as people leave them, for a built-in architecture and for one on the transformers backend."""

import functools
import json
import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseplane.errors import CheckpointError
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.files import Folder
from fuseplane.loading.named import decoder_store
from fuseplane.loading.sources import CheckpointSource
from support.families import family_config
from support.logits import SMALL, assert_logits_close, engine_logits, random_ids, transformers_logits
from support.models import edit_json, llama_config, save_model

IDS = random_ids(12)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(
    params=[pytest.param("silu", id="built-in"), pytest.param("gelu", id="transformers", marks=pytest.mark.slow)]
)
def save(request, tmp_path):
    def save(name="model", seed=0, sharded=False, **changes):
        config = llama_config(hidden_act=request.param, **changes)
        return save_model(config, tmp_path / name, seed=seed, sharded=sharded, tokenizer=False)

    return save


# For what is decided before either reads a tensor.
built_in_only = pytest.mark.parametrize("save", ["silu"], indirect=True)


@pytest.fixture
def load(make_llm):
    return functools.partial(make_llm, **SMALL)


def rewrite(path, change):
    save_file({name: one.clone() for name, one in change(load_file(path)).items()}, path, {"format": "pt"})


def assert_as_transformers(llm, folder):
    assert_logits_close(engine_logits(llm, IDS), transformers_logits(folder, IDS), 1e-4)


TIED = {
    "as the embedding": lambda tensors: tensors,
    "as the head": lambda tensors: {HEAD if name == TABLE else name: one for name, one in tensors.items()},
    "as both": lambda tensors: tensors | {HEAD: tensors[TABLE]},
    "with another head": lambda tensors: tensors | {HEAD: tensors[TABLE].flip(0)},
    "with a head that differs in its last row": lambda tensors: (
        tensors | {HEAD: torch.cat((tensors[TABLE][:-1], tensors[TABLE][:1]))}
    ),
    "as a bare decoder": lambda tensors: {name.removeprefix("model."): one for name, one in tensors.items()},
}


@pytest.mark.parametrize("way", TIED)
def test_tied_weights(save, load, way):
    folder = save(tie_word_embeddings=True)
    rewrite(folder / SINGLE, TIED[way])
    assert_as_transformers(load(folder), folder)


@pytest.mark.parametrize("save", ["silu", "gelu"], indirect=True)
def test_an_untied_model_needs_its_head(save, load):
    folder = save(tie_word_embeddings=True)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match=f"lacks the tensor {HEAD}"):
        load(folder)


def test_a_single_file_wins_over_an_index(save, load):
    folder, other = save(sharded=True), save("other", seed=1)
    shutil.copy(other / SINGLE, folder)
    assert_as_transformers(load(folder), folder)
    assert_as_transformers(load(folder), other)


@pytest.mark.parametrize("name", ["model-00009-of-00009.safetensors", "consolidated.safetensors"])
def test_a_file_that_the_index_does_not_list_is_not_read(save, load, name):
    folder = save(sharded=True)
    shutil.copy(save("other", seed=1) / SINGLE, folder / name)
    assert_as_transformers(load(folder), folder)


def test_an_index_that_puts_tensors_in_the_wrong_shards(save, load):
    folder = save(sharded=True)
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=dict(zip(reversed(places), places.values(), strict=True)))
    assert_as_transformers(load(folder), folder)


@pytest.mark.parametrize("place", [0, -1])
def test_a_tensor_that_two_shards_hold(save, load, place, caplog):
    folder = save(sharded=True)
    shards = sorted(folder.glob("*.safetensors"))
    name, tensor = next((name, one) for name, one in load_file(shards[1]).items() if one.ndim == 2)
    rewrite(shards[place], lambda tensors: tensors | {name: -tensor})
    assert_as_transformers(load(folder), folder)
    assert name in caplog.text


@built_in_only
def test_an_index_of_an_earlier_save(save, load):
    folder = save(sharded=True)
    for path in folder.glob("*.safetensors"):
        path.rename(path.with_name(path.name.replace("-of-0", "-of-1")))
    with pytest.raises(CheckpointError, match=r"lacks the shard .* the index may be stale"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("model.fp16.safetensors", "remove the variant"),
        ("pytorch_model.bin", "save_pretrained"),
        ("adapter_model.safetensors", "and its adapter_config.json"),
        ("weights.safetensors", f"rename it {SINGLE}"),
    ],
)
@built_in_only
def test_weights_under_another_name(save, load, name, remedy):
    folder = save()
    (folder / SINGLE).rename(folder / name)
    with pytest.raises(CheckpointError, match=f"but has {name}; .*{remedy}"):
        load(folder)


@built_in_only
def test_a_clone_without_git_lfs_and_a_copy_of_the_caches_links(save, load):
    path = save() / SINGLE
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        load(path.parent)
    path.unlink()
    path.symlink_to("../../blobs/0")
    with pytest.raises(CheckpointError, match="cp -rL"):
        load(path.parent)


def test_a_config_with_a_byte_order_mark(save, load):
    folder = save()
    expected, path = transformers_logits(folder, IDS), folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_logits_close(engine_logits(load(folder), IDS), expected, 1e-4)


@pytest.mark.parametrize(
    ("stored", "configured", "name"),
    [
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, r"model\.layers\.2\."),
        ({"attention_bias": True}, {"attention_bias": False}, r"model\.layers\.0\.self_attn\.k_proj\.bias"),
    ],
)
def test_tensors_that_the_config_does_not_use_are_refused(save, load, stored, configured, name):
    folder = save(**stored)
    edit_json(folder / "config.json", **configured)
    with pytest.raises(CheckpointError, match=f"holds {name}.* does not use"):
        load(folder)


@pytest.mark.parametrize("save", ["silu", "gelu"], indirect=True)
def test_known_extras_are_passed_over_with_a_line_in_the_log(save, load, caplog):
    folder = save()
    extras = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.2.eh_proj.weight",
        "model.layers.2.self_attn.q_proj.weight",
        "mtp.fc.weight",
        "vision_tower.patch_embedding.weight",
    ]
    rewrite(folder / SINGLE, lambda tensors: tensors | {name: torch.ones(4) for name in extras})
    with caplog.at_level(logging.INFO, "fuseplane"):
        assert_as_transformers(load(folder), folder)
    assert "model.layers.2.eh_proj.weight and 3 more tensors" in caplog.text


def test_the_empty_tensors_of_a_model_without_shared_experts(load, tmp_path):
    folder = save_model(family_config("deepseek_v3", n_shared_experts=0), tmp_path, tokenizer=False)
    assert_as_transformers(load(folder), folder)


def test_a_plugins_architecture_may_have_names_of_its_own(tmp_path):
    names = ["tokens.weight", "layers.0.weight", "norm.weight"]
    save_file({name: torch.ones(2) for name in [*names, HEAD]}, tmp_path / SINGLE)
    store = decoder_store(Checkpoint(Folder(str(tmp_path))), is_tied=True)
    assert all(name in store for name in names[:2])
    assert store.unused == {"model.norm.weight"}


CHANGES = {
    "overwritten": lambda path, other: path.write_bytes(other.read_bytes()),
    "replaced": lambda path, other: other.replace(path),
    "truncated": lambda path, _: os.truncate(path, 100),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_that_changes_during_the_load(save, load, monkeypatch, change):
    path, other = save() / SINGLE, save("other", seed=1) / SINGLE
    read, pending = CheckpointSource.parameter, [CHANGES[change]]

    def read_and_change(source, parameter):
        tensor = read(source, parameter)
        if pending:
            pending.pop()(path, other)
        return tensor

    monkeypatch.setattr(CheckpointSource, "parameter", read_and_change)
    with pytest.raises(CheckpointError, match=f"{SINGLE} changed while the model was loading"):
        load(path.parent)
