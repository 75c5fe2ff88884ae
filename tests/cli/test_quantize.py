"""`fuseplane quantize`: what it saves loads and is right, and it never harms what is there."""

import errno
import json
import os
import random
import signal
import string
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fuseplane.backend import Parameter
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError
from fuseplane.loading import saving
from fuseplane.loading.description import describe_model
from fuseplane.loading.online import MIXED, ONLINE_SCHEMES
from fuseplane.loading.weights import stored_weights
from fuseplane.ops import dequantize_weight
from fuseplane.plugins import Plugins
from support.families import FAMILIES, family_config
from support.logits import engine_logits, mean_kl, random_ids, transformers_logits
from support.models import TINY_VOCABULARY, copy_model, edit_json, lively_model, llama_config, save_model

IDS = random_ids(48)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text("".join(random.Random(0).choices(string.ascii_letters + " " * 8, k=3000)))
    return path


@pytest.fixture
def quantize(command, tmp_path):
    def run(model, *words, out="out"):
        result = command("quantize", model, tmp_path / out, *words)
        assert result.status == 0, result.err
        return tmp_path / out

    return run


def save_family(family, folder):
    """With widths that groups of 32 divide."""
    return save_model(
        family_config(family, **{"v_head_dim": 32} if "v_head_dim" in FAMILIES[family][1] else {}), folder
    )


@pytest.mark.parametrize("name", [MIXED, "w4a16", "int8", "fp8"])
def test_the_copy_is_the_model_as_a_load_quantises_it(quantize, make_llm, tiny_llama, monkeypatch, name):
    monkeypatch.setattr(saving, "SHARD_BYTES", 30_000)
    out = quantize(tiny_llama, "-q", name)
    method = json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"]
    assert method == ("fuseplane" if name == MIXED else "compressed-tensors")
    assert len(list(out.glob("model-*.safetensors"))) > 1
    assert (out / "tokenizer.json").read_bytes() == (tiny_llama / "tokenizer.json").read_bytes()
    if name != MIXED:
        monkeypatch.setitem(ONLINE_SCHEMES, name, (ONLINE_SCHEMES[name][0], None))
    assert engine_logits(make_llm(out), IDS).equal(engine_logits(make_llm(quantization=name), IDS))


@pytest.mark.parametrize(
    "family",
    [pytest.param(one, marks=[] if one in ("qwen2", "gpt_oss") else slow) for one in FAMILIES],
)
def test_every_family_is_calibrated_and_saved(quantize, make_llm, tmp_path, text, family):
    model = save_family(family, tmp_path / "model")
    llm = make_llm(quantize(model, "--calibration", text, "--calibration-tokens", 512), max_num_batched_tokens=64)
    assert engine_logits(llm, IDS).isfinite().all()
    plan, saved = llm.engine.local.plan, llm.engine.model.open_weights("auto")
    original = describe_model(EngineSettings(model=model, quantization=MIXED), Plugins()).open_weights("auto")
    for weight in stored_weights(plan.weights):
        if isinstance(weight, Parameter):
            assert saved.parameter(weight).equal(original.parameter(weight))
        elif weight.role != "router":
            values, nearest, dense = (
                torch.cat([dequantize_weight(part, spec.scheme) for part in source.linear(spec)])
                for source, spec in ((saved, weight), (original, weight), (original, replace(weight, scheme=None)))
            )
            # Error feedback moves weights further than plain rounding does, to make their errors cancel.
            assert (values - dense).norm() <= 2 * (nearest - dense).norm()
            is_calibrated = weight.role in ("linear", "expert") and weight in plan.weights  # MLA's expansion is not
            assert values.equal(nearest) != is_calibrated, weight.names


@pytest.mark.parametrize("name", [MIXED, "w4a16"])
def test_stacked_experts_and_a_tied_copy_are_replaced(quantize, make_llm, tmp_path, name):
    model = save_model(config := family_config("qwen3_moe", tie_word_embeddings=True), tmp_path / "model")
    expected = engine_logits(make_llm(quantize(model, "-q", name, out="plain")), IDS)
    tensors = {key: one.clone() for key, one in lively_model(config).state_dict().items()}
    assert {"lm_head.weight", "model.layers.0.mlp.experts.gate_up_proj"} <= tensors.keys()
    save_file(tensors | {"model.visual.proj.weight": torch.ones(32, 32)}, model / "model.safetensors")
    out = quantize(model, "-q", name)
    assert engine_logits(make_llm(out), IDS).equal(expected)
    assert load_file(out / "model.safetensors")["model.visual.proj.weight"].equal(torch.ones(32, 32))


@pytest.mark.parametrize("name", [MIXED, "w4a16"])
def test_a_model_of_the_transformers_backend(quantize, make_llm, tmp_path, text, name):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = save_model(transformers.PhiConfig(**TINY_VOCABULARY | sizes), tmp_path / "model")
    truth, logits = (
        transformers_logits(model, IDS),
        engine_logits(make_llm(quantize(model, "-q", name, "--calibration", text)), IDS),
    )
    assert 0 < mean_kl(logits, truth) < 0.1 * mean_kl(truth.roll(1, 0), truth)


@pytest.mark.parametrize("name", [MIXED, "w4a16"])
def test_calibration_helps_on_other_text(quantize, make_llm, tiny_llama, text, name):
    llm = make_llm()
    ids = llm.get_tokenizer().encode("".join(random.Random(1).choices(string.ascii_letters + " " * 8, k=300)))
    plain, calibrated = (
        mean_kl(
            engine_logits(make_llm(quantize(tiny_llama, "-q", name, *words, out=out)), ids), engine_logits(llm, ids)
        )
        for out, words in (("plain", []), ("calibrated", ["--calibration", text]))
    )
    assert calibrated < 0.85 * plain


@slow
@pytest.mark.parametrize("name", ["w4a16", "int8", "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_transformers_loads_the_same_weights(quantize, make_llm, tmp_path, family, name):
    pytest.importorskip("compressed_tensors")
    out = quantize(save_family(family, tmp_path / "model"), "-q", name)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = None  # the two would tip some to different codes
    edit_json(out / "config.json", quantization_config=config)
    assert mean_kl(engine_logits(make_llm(out), IDS), transformers_logits(out, IDS)) < 1e-3


def test_bad_input_is_refused_and_leaves_nothing(command, quantize, tiny_llama, tmp_path, text):
    (short := tmp_path / "short.txt").write_text("Hello")
    (binary := tmp_path / "binary.txt").write_bytes(b"\xff\xfe" * 4000)
    spoiled = copy_model(tiny_llama, tmp_path / "spoiled")
    tensors = load_file(spoiled / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, spoiled / "model.safetensors")
    ragged = save_model(llama_config(intermediate_size=100), tmp_path / "ragged")
    gpt2 = save_model(transformers.GPT2Config(**TINY_VOCABULARY, n_embd=32, n_layer=1, n_head=2), tmp_path / "gpt2")
    (adapter := tmp_path / "adapter").mkdir()
    peft = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(tiny_llama)}
    edit_json(adapter / "adapter_config.json", **peft, target_modules=["o_proj"])
    factors = {"A": torch.ones(2, 64), "B": torch.ones(64, 2)}
    prefix = "base_model.model.model.layers.0.self_attn.o_proj.lora_"
    save_file({f"{prefix}{key}.weight": one for key, one in factors.items()}, adapter / "adapter_model.safetensors")
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)
    transformers.BertModel(config).save_pretrained(encoder := tmp_path / "encoder")
    cases = [
        ([tmp_path / "absent"], "does not exist"),
        ([quantize(tiny_llama, out="quantised")], "is quantised already"),
        ([ragged], "groups of 32, which do not divide the 100 inputs"),
        ([gpt2], "transposed"),
        ([adapter], "is an adapter"),
        ([encoder], "gives embeddings or scores"),
        *(([spoiled, "-q", name], "layers.1.mlp.up_proj") for name in (MIXED, "w4a16", "int8", "fp8")),
        ([spoiled, "--calibration", text], "not finite"),
        ([tiny_llama, "--calibration", tmp_path / "absent.txt"], "absent.txt cannot be read"),
        ([tiny_llama, "--calibration", binary], "UTF-8"),
        ([tiny_llama, "--calibration", short], "give at least 512"),
        ([tiny_llama, "--calibration", text, "--calibration-tokens", 0], "choose 512 to"),
        ([tiny_llama, "--calibration", text, "-q", "fp8"], "leave out --calibration"),
    ]
    before = set(tmp_path.iterdir())
    for (model, *words), cause in cases:
        result = command("quantize", model, tmp_path / "out", *words)
        assert result.status in (1, 2)
        assert cause in result.err
        assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("fault", ["there before", "there meanwhile", "full disk", "interrupt", "terminate"])
def test_out_is_whole_or_untouched(command, tiny_llama, tmp_path, monkeypatch, fault):
    (out := tmp_path / "out").mkdir()
    theirs = [out / "config.json"] if fault.startswith("there") else []

    def save(*args):
        save_file(*args)
        assert not (out / "tokenizer.json").exists()
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if theirs:
            return theirs[0].write_text("mine")
        return os.kill(os.getpid(), signal.SIGINT if fault == "interrupt" else signal.SIGTERM)

    monkeypatch.setattr(saving, "save_file", save)
    if fault == "there before":
        theirs[0].write_text("mine")
    try:
        status = command("quantize", tiny_llama, out).status
    except SystemExit as ended:
        status = ended.code
    assert status == {"there before": 2, "interrupt": 130, "terminate": 143}.get(fault, 1)
    assert sorted(tmp_path.rglob("*")) == [out, *theirs]
    assert all(path.read_text() == "mine" for path in theirs)


def test_a_damaged_or_later_copy_is_refused(quantize, make_llm, tiny_llama, tmp_path):
    out = quantize(tiny_llama, "-q", MIXED)
    config, name = json.loads((out / "config.json").read_text())["quantization_config"], "model.layers.0.mlp.down_proj"
    for index, (change, cause) in enumerate(
        [({"version": 2}, "upgrade Fuseplane"), ({"groups": [config["groups"][1] | {"table": [1]}]}, "16 codes")]
    ):
        with pytest.raises(CheckpointError, match=cause):
            make_llm(copy_model(out, tmp_path / str(index), config={"quantization_config": config | change}))
    tensors = {key: one.clone() for key, one in load_file(out / "model.safetensors").items()}
    for kind, spoil in (("column_scales", torch.zeros_like), ("scales", lambda one: one / 0), ("high_bits", torch.t)):
        key = f"{name}.{kind}"
        save_file(tensors | {key: spoil(tensors[key]).contiguous()}, out / "model.safetensors")
        with pytest.raises(CheckpointError, match=key):
            make_llm(out)
