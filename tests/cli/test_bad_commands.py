"""A mistake on the command line gets one sentence, with its cause and its remedy."""

import shlex

import pytest

from support.models import copy_model


def assert_refused(result, cause):
    *log, error = result.err.splitlines()
    assert result.status in (1, 2)
    assert not result.out
    assert all(line.startswith("fuseplane: ") and "error" not in line for line in log)
    assert error.startswith("fuseplane: error: ")
    assert cause in error
    assert "; " in error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("generat MODEL", "generat"),
        ("bench", "KIND"),
        ("generate --prompt a", "no model"),
        ("generate MODEL", "no prompt"),
        ("generate MODEL other --prompt a", "other"),
        ("generate MODEL --model other --prompt a", "two models"),
        ("generate /no/such/folder --prompt a", "does not exist"),
        ("generate MODEL --promt a", "did you mean --prompt"),
        ("generate MODEL --prompt a --max-tokns=3", "did you mean --max-tokens"),
        ("generate MODEL --prompt a --max-tokens", "--max-tokens"),
        ("generate MODEL --prompt a --max-tokens many", "max_tokens"),
        ("generate MODEL --prompt a --temperature nan", "temperature"),
        ("generate MODEL --prompt a --block-size 12", "8, 16, 32, 64, 128, 256, 512 or 1024"),
        ("generate MODEL --prompt a --logit-bias {", "JSON"),
        ("generate MODEL --prompt a --logit-bias '{\"999\": 1}'", "outside the vocabulary"),
        ("generate MODEL --prompt a --max-model-len 9999", "512"),
        ("generate MODEL --prompt a --gpu-memory-utilization 0.000001", "raise gpu_memory_utilization"),
        ("generate MODEL --prompt a --platform nowhere", "nowhere"),
        ("generate MODEL --prompt a --config /no/such.yaml", "cannot be read"),
        ("generate MODEL --prompt '' --no-chat", "empty"),
        ("generate MODEL --prompt a\udcff", "surrogate"),
        ("generate MODEL --prompt a --skip-tokenizer-init", "tokenizer"),
        ("chat MODEL -n 2", "fuseplane generate"),
        ("bench latency MODEL --input-len 600", "context"),
        ("bench throughput MODEL --num-prompts 0", "num_prompts"),
        ("bench throughput MODEL --output-json /no/such/figures.json", "cannot be written"),
        ("backends --platform nowhere", "nowhere"),
    ],
    ids=ascii,
)
def test_a_bad_command_line(command, tiny_llama, line, cause):
    assert_refused(command(*(tiny_llama if word == "MODEL" else word for word in shlex.split(line))), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"max_tokens: [", "not valid YAML"),
        (b"- 1", "no settings"),
        (b"max_tokns: 3", "did you mean max_tokens"),
        (b"max_tokens: 3\nmax-tokens: 4", "line 2"),
        (b"prompt: \xe9", "UTF-8"),
        (b"top_p: 2", "top_p"),
        (b"seed: 2024-13-45", "not valid YAML"),
        (b"? [a]\n: 1", "not valid YAML"),
        (b"hf-overrides: '{'", "JSON"),
        (b"no-enable-prefix-caching: maybe", "true or false"),
        (b"no-enable-prefix-caching: true\nenable-prefix-caching: true", "is given too"),
    ],
)
def test_a_bad_settings_file(command, tiny_llama, tmp_path, content, cause):
    (tmp_path / "settings.yaml").write_bytes(content)
    assert_refused(command("generate", tiny_llama, "--prompt", "a", "--config", tmp_path / "settings.yaml"), cause)


def test_a_bad_checkpoint(command, tiny_llama, tmp_path):
    folder = copy_model(tiny_llama, tmp_path / "cut", tokenizer_config={"chat_template": None})
    assert_refused(command("chat", folder), "--chat-template")
    (folder / "model.safetensors").write_bytes((tiny_llama / "model.safetensors").read_bytes()[:-1])
    assert_refused(command("generate", folder, "--prompt", "a"), "truncated")
    folder = copy_model(tiny_llama, tmp_path / "odd", config={"architectures": ["NoSuch"], "model_type": "no_such"})
    assert_refused(command("generate", folder, "--prompt", "a"), "NoSuch")


def test_bytes_that_are_not_text_on_standard_input(command, tiny_llama):
    assert_refused(command("generate", tiny_llama, stdin=b"caf\xe9"), "not text")
    assert_refused(command("chat", tiny_llama, stdin=b"caf\xe9\n"), "text")


def test_a_bad_logging_level(command, tiny_llama, monkeypatch):
    monkeypatch.setenv("FUSEPLANE_LOGGING_LEVEL", "loud")
    assert_refused(command("generate", tiny_llama, "--prompt", "a"), "DEBUG")
