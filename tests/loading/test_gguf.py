"""GGUF: families as llama.cpp's converter wrote them, types as the gguf package decodes them, and faulty files."""

import json
import math
import random
import re
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch

from fuseplane import ops
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.description import describe_model
from fuseplane.loading.files import open_model
from fuseplane.loading.gguf import blocks
from fuseplane.plugins import Plugins
from fuseplane.text.tokenizer import load_tokenizer
from support.commands import command  # noqa: F401
from support.gguf_families import CONVERTED, extract, original
from support.gguf_files import Gguf, k_mix, random_blocks
from support.logits import SMALL, assert_logits_close, engine_logits, mean_kl, random_ids, transformers_logits
from support.plugins import install_backend  # noqa: F401
from support.requests import complete, greedy
from support.serving import Served
from support.tokenizer import EOS_IDS, TOKEN_IDS

IDS = random_ids(45, vocab_size=len(TOKEN_IDS))
EXACT = SMALL | {"dtype": "float32", "disabled_kernels": "*"}


def sampled(names, *sample):
    return [pytest.param(name, marks=() if name in sample else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return extract(tmp_path_factory.mktemp("converted"))


@pytest.fixture
def mistral(converted):
    return Gguf(converted / "mistral.gguf")


@pytest.fixture(scope="module")
def mixed(converted):
    """A Mixtral that is wide enough for two ranks of K types, and its logits with the weights dequantised."""
    from fuseplane import LLM

    file = Gguf(converted / "mixtral.gguf")
    path = file.widened(512).quantized(k_mix).save(converted / "mixed.gguf")
    assert {kind for _, kind in file.tensors.values()} > blocks.TYPES.keys()
    with LLM(file.dequantized().save(converted / "unmixed.gguf"), **SMALL) as llm:
        return path, engine_logits(llm, IDS)


@pytest.mark.parametrize("name", sampled(CONVERTED, "llama", "deepseek_v3", "gemma4_moe", "qwen3_5"))
def test_each_family_matches_its_original(make_llm, converted, name):
    logits = engine_logits(make_llm(converted / f"{name}.gguf", **SMALL), IDS, num_decoded=3)
    expected = transformers_logits(original(name), IDS)
    assert_logits_close(logits, expected[:, : logits.shape[1]])  # Gemma's converter drops the rows that only pad


@pytest.mark.parametrize("heads", [None, [2, 0, 3, 1]], ids=["in order", "heads reordered"])
@pytest.mark.parametrize("kind", blocks.TYPES)
def test_each_type_stays_packed_and_keeps_every_value(kind, heads, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_BYTES", 1000)
    data, scheme = random_blocks(kind, (9, 512)), blocks.scheme_of(kind, heads and 128)
    tensors = blocks.unpack(kind, data, heads and np.array(heads), scheme)
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    assert torch.equal(
        ops.dequantize_weight(tensors, scheme), expected.view(9, 4, 128)[:, heads or slice(None)].flatten(1)
    )
    assert scheme.row_bytes(512) <= 1.06 * data.shape[1]


@pytest.mark.parametrize(
    "name", sampled(["llama", "qwen3_5", "qwen3_next", "glm_moe_dsa", "gpt_oss", "gemma4"], "qwen3_5")
)
def test_quantised_tensors_are_rearranged_as_plain_ones_are(make_llm, converted, tmp_path, name):
    file = Gguf(converted / f"{name}.gguf").quantized(lambda name: "MXFP4" if "exps" in name else "Q5_1")
    packed = make_llm(file.save(tmp_path / "packed.gguf"), **EXACT)
    plain = make_llm(file.dequantized().save(tmp_path / "plain.gguf"), **EXACT)
    assert_logits_close(engine_logits(packed, IDS), engine_logits(plain, IDS))
    assert packed.engine.core.memory.weight_bytes < plain.engine.core.memory.weight_bytes / 2


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="native"),
        pytest.param(EXACT, id="reference"),
        pytest.param(EXACT | {"tensor_parallel_size": 2}, id="two ranks", marks=pytest.mark.slow),
        pytest.param(
            {"platform": "cuda_sm90", "emulate": "kernels", "max_num_seqs": 2},
            id="triton",
            marks=[pytest.mark.slow, pytest.mark.job("cuda_sm90")],
        ),
    ],
)
def test_a_file_of_every_type(make_llm, mixed, settings):
    (path, expected), llm = mixed, make_llm(mixed[0], **SMALL | settings)
    if settings.get("dtype") == "float32":
        assert_logits_close(engine_logits(llm, IDS[:12], 1), expected[:12])
    else:
        assert "reference" not in llm.engine.core.plan.kernel_counts()
        assert mean_kl(engine_logits(llm, IDS[:12]), expected[:12]) < 2e-3
        assert llm.engine.core.memory.weight_bytes < 1.3 * path.stat().st_size


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's tools are not on the PATH")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "IQ4_XS", "Q5_1", "MXFP4_MOE"])
def test_perplexity_on_what_llama_quantize_writes_is_that_of_llama_cpp(make_llm, converted, tmp_path, kind):
    source, path = Gguf(converted / "mixtral.gguf").widened(256).save(tmp_path / "a.gguf"), tmp_path / "b.gguf"
    (tmp_path / "text").write_text(text := "".join(random.Random(0).choices("ABCDEFGH 0123,.", k=1100)))
    subprocess.run(["llama-quantize", source, path, kind, "1"], check=True, capture_output=True)
    words = ["llama-perplexity", "-m", path, "-f", tmp_path / "text", "-c", "512", "--chunks", "1", "-t", "1"]
    log = subprocess.run(words, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    llm = make_llm(path, num_gpu_blocks_override=40)
    ids = llm.get_tokenizer().encode(text)[:512]
    loss = torch.nn.functional.cross_entropy(engine_logits(llm, ids[:-1])[256:], torch.tensor(ids[257:]))
    assert math.exp(loss) == pytest.approx(float(re.search(r"PPL = ([\d.]+)", log)[1]), rel=0.005)


def test_an_mtp_head_in_the_file_proposes_tokens(make_llm, converted, tmp_path):
    file = Gguf(converted / "qwen3_5.gguf")
    file.metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    file.tensors |= {name.replace("blk.1.", "blk.3."): one for name, one in file.tensors.items() if "blk.1." in name}
    for name in ("enorm", "hnorm", "shared_head_norm"):
        file.tensors[f"blk.3.nextn.{name}.weight"] = file.tensors["output_norm.weight"]
    file.tensors["blk.3.nextn.eh_proj.weight"] = random_blocks("Q8_0", (64, 128)), "Q8_0"
    path, settings = file.save(tmp_path / "m.gguf"), {"dtype": "float32", "num_gpu_blocks_override": 32}
    drafting, plain = make_llm(path, speculative_config={"method": "mtp"}, **settings), make_llm(path, **settings)
    assert complete(drafting, "the cat", greedy()).token_ids == complete(plain, "the cat", greedy()).token_ids


@pytest.mark.slow
def test_serve(mixed):
    with Served(mixed[0]) as server:
        answer = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3})
    assert answer.status == 200 and answer.body["model"] == str(mixed[0])


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_16_bit_files_run_in_bfloat16(make_llm, converted, mistral, tmp_path, kind):
    """The weights have few digits, so either type holds them."""
    llm = make_llm(mistral.quantized(lambda _: kind).save(tmp_path / "m.gguf"), **SMALL)
    same = make_llm(converted / "mistral.gguf", dtype="bfloat16", **SMALL)
    assert torch.equal(engine_logits(llm, IDS), engine_logits(same, IDS))


def test_quantising_while_loading_takes_only_a_plain_file(make_llm, converted, mixed):
    assert len(engine_logits(make_llm(converted / "mistral.gguf", quantization="int8", **SMALL), IDS)) == len(IDS)
    with pytest.raises(SettingsError, match="already quantised, as gguf"):
        make_llm(mixed[0], quantization="int8")


def test_split_files(make_llm, converted, mistral, tmp_path):
    first = mistral.save(tmp_path / "m-F32.gguf", split_max_tensors=11, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    llm, whole = make_llm(f"{tmp_path}:f32", **SMALL), make_llm(converted / "mistral.gguf", **SMALL)
    assert torch.equal(engine_logits(llm, IDS), engine_logits(whole, IDS))
    assert llm.engine.model.files.found == parts and len(parts) == 3  # the weight cache's key
    with pytest.raises(CheckpointError, match="one of 3 parts; give the first"):
        open_model(str(parts[1]))
    parts[2].replace(parts[1])
    with pytest.raises(CheckpointError, match="is not part 2 of"):
        open_model(str(first))
    parts[1].unlink()
    with pytest.raises(CheckpointError, match=f"lacks its part {parts[1].name}"):
        open_model(str(first))


def test_the_tokenizer_template_end_tokens_and_sampling_come_from_the_file(make_llm, tiny_llama, mistral, tmp_path):
    mistral.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    mistral.metadata["tokenizer.chat_template.tool_use"] = "for tools"
    (tmp_path / "chat_template.jinja").write_text("another model's")
    llm, source = make_llm(mistral.save(tmp_path / "m.gguf")), load_tokenizer(open_model(str(tiny_llama)))
    ours, text = llm.get_tokenizer(), "the cat  sat, é\n"
    assert ours.encode(text) == source.encode(text)
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    chat = [{"role": "user", "content": "the <|end|> dog"}]
    assert ours.apply_chat_template(chat, tokenize=False) == source.apply_chat_template(chat, tokenize=False)
    assert ours.apply_chat_template(chat).count(TOKEN_IDS["<|end|>"]) == 1
    assert ours.chat_template.require(has_tools=True) == "for tools"
    assert llm.engine.model.eos_token_ids == set(EOS_IDS)
    assert llm.engine.model.sampling_defaults == {"temperature": 0.7, "top_k": 20}


def test_an_unknown_tokenizer_can_be_replaced(make_llm, tiny_llama, mistral, tmp_path):
    mistral.metadata |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}
    with pytest.raises(CheckpointError, match=r"pre-tokenizer 'novel'.*tokenizer setting"):
        make_llm(mistral.save(tmp_path / "m.gguf"))
    assert complete(make_llm(tmp_path / "m.gguf", tokenizer=str(tiny_llama)), "the cat", greedy()).token_ids


def _tensor(name, data, kind="F32"):
    return lambda file: file.tensors.update({name: (data, kind)})


def _metadata(key, value):
    return lambda file: file.metadata.update({key: value})


UP = "blk.1.ffn_up.weight"
FAULTS = {
    "ffn_up.weight in .* has the type Q3_K": _tensor(UP, np.zeros((2, 110), np.uint8), "Q3_K"),
    "ffn_up.weight in .* has a scale that is not finite": _tensor(UP, np.full((96, 68), 255, np.uint8), "Q8_0"),
    "output_norm.weight in .* is quantised": _tensor("output_norm.weight", np.zeros(68, np.uint8), "Q8_0"),
    r"up_proj.weight in .* has shape \[95, 64\]": _tensor(UP, np.zeros((95, 64), np.float32)),
    "holds blk.0.novel.weight, which": _tensor("blk.0.novel.weight", np.ones(4, np.float32)),
    "lacks the tensor model.layers.1.mlp.up_proj": lambda file: file.tensors.pop(UP),
    "it lacks llama.context_length": lambda file: file.metadata.pop("llama.context_length"),
    "architecture rwkv7": _metadata("general.architecture", "rwkv7"),
    "is an embedding model": _metadata("llama.pooling_type", 1),
    "too few tensors": _metadata("llama.block_count", 1 << 30),
    "damaged metadata": _metadata("llama.embedding_length", "wide"),
    "needs the transformers backend": lambda file: file.metadata.update(
        {"llama.rope.scaling.type": "novel", "llama.rope.scaling.factor": 2.0}
    ),
}


@pytest.mark.parametrize("message", sampled(FAULTS, *list(FAULTS)[:-1]))
def test_what_cannot_run_is_refused_by_name(make_llm, mistral, tmp_path, message):
    FAULTS[message](mistral)
    with pytest.raises(CheckpointError, match=message):
        make_llm(mistral.save(tmp_path / "m.gguf"), **SMALL)


def test_damaged_bytes_give_a_clear_error_or_a_model(converted, tmp_path):
    whole, path, plugins = (converted / "gemma4_moe.gguf").read_bytes(), tmp_path / "m.gguf", Plugins()
    for content, message in [
        *((whole[:size], "truncated or damaged") for size in (0, 3, 30, 3000, len(whole) - 100)),
        (b"<html>" + whole, "does not begin as GGUF does"),
        (b"GGUF" + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:], "ends within its header"),
    ]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            open_model(str(path), plugins=plugins)
    generator, refused = random.Random(0), 0
    tokens, tensors = whole.index(b"tokenizer.ggml.tokens"), whole.index(b"rope_freqs.weight")
    for place in generator.sample([*range(tokens), *range(tensors - 600, tensors + 2000)], 150):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << generator.randrange(8)]) + whole[place + 1 :])
        try:
            load_tokenizer(describe_model(EngineSettings(model=str(path)), plugins).files)
        except CheckpointError:
            refused += 1
    assert refused > 50


def test_names_that_give_no_one_file(mistral, tmp_path, make_llm):
    for name in ("a-Q4_0", "b-Q4_0", "a-F16", "a-BF16", "mmproj-F16"):
        mistral.save(tmp_path / f"{name}.gguf")
    assert open_model(f"{tmp_path}:F16").found == [tmp_path / "a-F16.gguf"]
    assert open_model(f"{tmp_path}:b-Q4_0.gguf").found == [tmp_path / "b-Q4_0.gguf"]
    for ending, message in {
        ":Q4_0": "several files of type Q4_0; choose from a-Q4_0.gguf, b-Q4_0.gguf",
        ":Q8_0": "no file of type Q8_0; choose from a-BF16.gguf",
        ":c.gguf": "has no file c.gguf",
        ":../a-F16.gguf": "does not exist",
        "/c.gguf": "c.gguf does not exist",
        "": "holds GGUF files; choose one",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            make_llm(f"{tmp_path}{ending}")


def test_explain_and_run_batch(command, mixed, mistral, tmp_path):  # noqa: F811
    explained = command("explain", mixed[0], "--platform", "cuda_sm90")
    assert explained.status == 0 and "triton_weight_only_linear" in explained.out
    path, requests, output = mistral.save(tmp_path / "m.gguf"), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"model": str(path), "messages": [{"role": "user", "content": "the cat"}], "max_tokens": 3}
    requests.write_text(json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}))
    assert command("run-batch", path, "-i", requests, "-o", output).status == 0
    assert json.loads(output.read_text())["response"]["status_code"] == 200
    mistral.quantized(lambda _: "Q8_0").save(path)
    assert command("run-batch", path, "-i", requests, "-o", output).status != 0  # it is no longer the same job


def test_a_plugin_reads_a_container_of_its_own(install_backend, make_llm, tiny_llama, tmp_path):  # noqa: F811
    install_backend(
        "pointer",
        """
        import json, pathlib
        from safetensors.torch import load_file

        class Pointer(Container):
            def __init__(self, path):
                self.name, self.paths, self.folder = str(path), [path], pathlib.Path(path.read_text())
                self.tensors = load_file(self.folder / "model.safetensors")

            def names(self):
                return list(self.tensors)

            def read_json(self, filename):
                return json.loads((self.folder / filename).read_text()) if filename == "config.json" else None

            def describe(self, name):
                return tuple(self.tensors[name].shape), "F32"

            def read(self, name):
                return self.tensors[name]

        @hookimpl
        def fuseplane_container(path):
            return Pointer(path) if path.suffix == ".pointer" else None
        """,
    )
    (path := tmp_path / "model.pointer").write_text(str(tiny_llama))
    assert torch.equal(engine_logits(make_llm(path, **SMALL), IDS), engine_logits(make_llm(**SMALL), IDS))
