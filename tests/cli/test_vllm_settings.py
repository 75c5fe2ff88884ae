"""vLLM's settings mean the same as a flag, in a settings file, and as a keyword."""

import argparse
import logging
import shlex
from dataclasses import asdict, replace

import pytest
import yaml

from fuseplane import LLM, AsyncEngineArgs, EngineArgs
from fuseplane.cli import make_parser
from fuseplane.cli.flags import read_settings
from fuseplane.config import CompilationConfig, EngineSettings, PassConfig, vllm
from fuseplane.errors import RequestError, SettingsError
from fuseplane.serving.settings import ServerSettings
from support.requests import complete, greedy, tokens


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    parser, path = make_parser(), tmp_path_factory.mktemp("settings") / "a.yaml"

    def read(line="", text="", encoding="utf-8"):
        path.write_text(text, encoding)
        args = parser.parse_args(["serve", *shlex.split(line), "--config", str(path), "m"])
        own, engine = read_settings(args, ServerSettings, EngineSettings)
        return ServerSettings(**own), EngineSettings(**engine)

    return read


def spellings(read, line, text, keywords):
    return [lambda: read(line)[1], lambda: read(text=text)[1], lambda: EngineSettings(model="m", **keywords)]


@pytest.mark.parametrize(
    ("line", "text", "keywords"),
    [
        ("--tensor-parallel 2", "tensor-parallel: 2", {"tensor_parallel_size": 2}),
        ("--max-model-len 4k", "max-model-len: 4k", {"max_model_len": 4000}),
        ("--max-model-len 4K", "max_model_len: 4K", {"max_model_len": 4096}),
        ("--max-model-len 25.6k", "max-model-len: 25.6k", {"max_model_len": "25600"}),
        ("--max-model-len auto", "max-model-len: -1", {"max_model_len": -1}),
        ("--max-model-len -1", "max-model-len: auto", {"max_model_len": "auto"}),
        ("--kv-cache-memory-bytes 1G", "kv-cache-memory-bytes: 1.073741824e+9", {"kv_cache_memory_bytes": 1 << 30}),
        ("--no-enable-prefix-caching", "no-enable-prefix-caching: true", {"enable_prefix_caching": False}),
        ("", "no-trust-remote-code: false", {}),
        ("-q fp8 --device cpu", "q: fp8\ndevice: cpu", {"quantization": "fp8", "device": "cpu"}),
        ("--revision 0012e45", "revision: 0012e45", {"revision": "0012e45"}),
        ("--load-format fastsafetensors", "load-format: hf", {"load_format": "auto"}),
        ("""--hf-overrides '{"a": 1}'""", """hf-overrides: '{"a": 1}'""", {"hf_overrides": {"a": 1}}),
        ("--hf-overrides.a 1", "hf-overrides.a: 1", {"hf_overrides": {"a": 1}}),
        ("-cc.level=0", "compilation-config: {level: 0}", {"compilation_config": {"mode": 0}}),
    ],
)
def test_each_spelling_gives_the_same_settings(read, line, text, keywords):
    flag, file, keyword = (make() for make in spellings(read, line, text, keywords))
    assert flag == file == keyword
    assert (keyword != EngineSettings(model="m")) == bool(keywords.keys() - {"load_format"})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("disable-log-requests", True),
        ("enable-prompt-tokens-details", True),
        ("disable-cascade-attn", True),
        ("enable-eplb", True),
        ("decode-context-parallel-size", 1),
        ("tokenizer-mode", "auto"),
        ("cpu-offload-gb", 0),
        ("max-cudagraph-capture-size", 256),
        ("stream-interval", 4),
        ("limit-mm-per-prompt", {"image": 0}),
        ("structured-outputs-config", {"backend": "xgrammar"}),
    ],
)
def test_a_setting_that_changes_no_answer_is_accepted(read, flag, value):
    line, name = f"--{flag} {'' if value is True else shlex.quote(str(value))}", flag.replace("-", "_")
    for make in spellings(read, line, yaml.dump({flag: value}), {name: value}):
        assert make().ignored() == [name]
        assert make().model_dump() == EngineSettings(model="m").model_dump()


def test_nested_and_short_spellings(read):
    nested = {"cudagraph_capture_sizes": [1], "pass_config": {"eliminate_noops": True}}
    line = "-dcp 1 -cc.cudagraph_capture_sizes [1] -cc.pass_config.eliminate_noops=true"
    built = CompilationConfig(cudagraph_capture_sizes=[1], pass_config=PassConfig(eliminate_noops=True))
    text, keywords = yaml.dump({"dcp": 1, "cc": nested}), {"decode_context_parallel_size": 1}
    keywords["compilation_config"] = built
    for make in spellings(read, line, text, keywords):
        assert make().ignored() == [
            "decode_context_parallel_size",
            "compilation_config.cudagraph_capture_sizes",
            "compilation_config.pass_config.eliminate_noops",
        ]
    assert read("--limit-mm-per-prompt.video 0 --no-enable-log-requests")[1].ignored() == [
        "enable_log_requests",
        "limit_mm_per_prompt",
    ]


def test_all_that_is_lacking_is_refused_in_one_message(read):
    given = {"nnodes": 2, "cpu_offload_gb": 10, "hf_token": "hf_secret", "block_size": 3}
    line = " ".join(f"--{name} {value}" for name, value in given.items())
    for make in spellings(read, line, yaml.dump(given), given):
        with pytest.raises(SettingsError) as caught:
            make()
        assert all(name in str(caught.value) for name in given) and "hf_secret" not in str(caught.value)
    with pytest.raises(SettingsError, match=r"port.*tool_parser_plugin"):
        read("--tool-parser-plugin a.py --port 70000")


@pytest.mark.parametrize(
    "line",
    [
        "-tp 8 --enable-expert-parallel --disable-cascade-attn --async-scheduling --disable-log-requests --seed 1",
        "--mm-encoder-tp-mode data --mm-processor-cache-gb 0 --mm-processor-cache-type shm --language-model-only",
        """--mm-processor-kwargs '{"size": 9}' --limit-mm-per-prompt '{"image": 4}' --allowed-local-media-path /a""",
        "--tokenizer_mode mistral --config_format mistral --load_format mistral --enable-auto-tool-choice",
        "--block-size=1 --attention-backend ROCM_AITER_FA --swap-space 16 --distributed-executor-backend mp",
        "--chat-template-content-format=string --generation-config vllm --served-model-name a --trust-remote-code",
        "--quantization int8_per_channel_weight_only --kv-cache-dtype fp8 --dtype bfloat16 --optimization-level 3",
        "--speculative-config.method step3p5_mtp --speculative-config.num_speculative_tokens 1 --max-num-seqs 8",
        """--speculative-config '{"method": "ernie_mtp", "model": "m"}' --no-enable-chunked-prefill""",
        """--compilation-config '{"mode": 3, "use_inductor": false, "pass_config": {"fuse_minimax_qk_norm": true}}'""",
        "-cc.use_inductor_graph_partition=True --compilation_config.pass_config.fuse_allreduce_rms true",
        "--gpu-memory-utilization=0.9 --max-num-batched-tokens 1024 --max-model-len 1010000 --enable-prefix-caching",
        """--allowed-origins '["*"]' --allowed-methods GET POST --allowed-headers '["x-a"]' --allow-credentials""",
    ],
)
def test_the_flags_of_vllms_recipes_are_taken(read, line):
    assert read(line) != read()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-dcp 8", "no context parallelism"),
        ("--cpu-offload-gb 9", "weights stay on the device"),
        ("--logits_processors a:B", "no custom logits processors"),
        ("--omni", "only models that take text"),
        ("--tool-server demo", "runs no tools"),
        ("--tokenizer-mode deepseek_v32", "chat encoder"),
        ("--reasoning-parser-plugin a.py", "reasoning_parser_plugin"),
        ("--allowed-origins https://a.example/", "no path"),
        ("--allowed-origins [a", "JSON list"),
        ("--allow-credentials", "add allowed_origins"),
        ("--default-chat-template-kwargs.messages 1", "may not set messages"),
    ],
)
def test_a_refusal_names_what_is_lacking(read, line, cause):
    with pytest.raises(SettingsError, match=cause):
        read(line)


def test_a_value_that_only_suits_vllms_kernels_gives_the_default(read):
    engine = read("--block-size 1 --load-format mistral")[1]
    assert (engine.block_size, engine.load_format, engine.ignored()) == (16, "auto", ["block_size", "load_format"])


def test_no_absent_setting_hides_a_real_one():
    assert not vllm.ENGINE_AND_SERVER.keys() & {*EngineSettings.model_fields, *ServerSettings.model_fields}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_alike_however_it_was_saved(read, encoding):
    assert read(text="revision: é\r\nseed: 3\r\n", encoding=encoding)[1] == EngineSettings(
        model="m", revision="é", seed=3
    )


@pytest.mark.parametrize(
    ("table", "accepted", "refused"),
    [
        (
            vllm.ENGINE_AND_SERVER,
            {"headless": "Off", "nnodes": "1", "logits_processors": [""]},
            {"nnodes": 2, "omni": True},
        ),
        (
            vllm.SAMPLING_FIELDS,
            {"logits_processors": [], "extra_args": {}, "n": 3, "best_of": 3},
            {"logits_processors": [abs], "best_of": 2, "spaces_between_special_tokens": False},
        ),
        (
            vllm.GENERATION_FIELDS,
            {"echo": False, "typical_p": 1.0, "modalities": ["text"]},
            {"random_seed": 0, "suffix": "0", "guided_json": {}, "modalities": ["text", "audio"]},
        ),
    ],
    ids=["settings", "sampling", "requests"],
)
def test_only_a_value_that_asks_for_something_is_refused(table, accepted, refused):
    assert not vllm.refusal(accepted, table)
    assert [name for name, _ in vllm.refusals(refused, table)] == list(refused)


def test_text_in_a_file_stays_text(read):
    server, _ = read(text="api-key: 0123\nserved-model-name: [1.10, no, 2024-01-01]")
    assert (server.api_key, server.served_model_name) == (["0123"], ["1.10", "no", "2024-01-01"])


def test_a_prompt_that_begins_like_a_flag_stays_text():
    texts = ["--max_tokens. What is that?", "--temp. is short", "--no_such=1 either"]
    assert make_parser().parse_args(["generate", "m", "--prompt", *texts]).prompt == texts


def test_start_up_names_the_ignored_settings_in_one_line(make_llm, caplog):
    with caplog.at_level(logging.INFO, "fuseplane"):
        make_llm(disable_cascade_attn=True, nnodes=1, cpu_offload_gb=None)
    (line,) = (one for one in caplog.messages if "no effect" in one)
    assert line.endswith(": disable_cascade_attn, nnodes")


def test_an_automatic_length_is_what_the_cache_holds(make_llm):
    llm = make_llm(max_model_len="auto", num_gpu_blocks_override=4)
    assert len(complete(llm, tokens([9] * 60), greedy(None)).token_ids) == 4
    with pytest.raises(RequestError, match="maximum context length of 64"):
        complete(llm, tokens([9] * 64), greedy())
    assert make_llm(max_model_len=-1).engine.model.max_context == 512


def test_engine_args(tiny_llama, make_llm):
    args = EngineArgs(model=tiny_llama, max_num_seqs=3, disable_cascade_attn=True)
    assert make_llm(**asdict(replace(args, max_model_len=64))).engine.model.max_context == 64
    with LLM.from_engine_args(args) as llm:
        assert llm.engine.settings.max_num_seqs == 3
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    parsed = parser.parse_args(["--model", str(tiny_llama), "-cc", '{"mode": 0}', "--max-num-seqs", "3"])
    assert make_llm(**vars(parsed)).engine.settings.max_num_seqs == 3
    assert EngineArgs.from_cli_args(parsed).compilation_config == {"mode": 0}
    with pytest.raises(SettingsError, match="did you mean max_num_seqs"):
        EngineArgs(model=tiny_llama, max_num_seq=3)


@pytest.mark.parametrize(
    ("gpu", "platform"),
    [("h100", "cuda_sm90"), ("A100", "cuda_sm80"), ("b200", "cuda_sm100"), ("MI300X", "rocm_gfx942")],
)
def test_a_gpus_name_gives_its_plan(command, tiny_llama, gpu, platform):
    result = command("explain", tiny_llama, "--platform", gpu)
    assert result.status == 0 and platform in result.out
