"""Starting, stopping and dying. Each test has a server of its own."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.models import copy_model
from support.processes import assert_gone, listening
from support.serving import CHAT, COMPLETIONS, ENDLESS, PATIENCE, Served, wait_for
from support.tokenizer import CHAT_TEMPLATE

HI = [{"role": "user", "content": "hi"}]


def test_a_busy_port_fails_before_the_model_is_looked_at(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("serve", "/no/such/model", "--port", taken.getsockname()[1])
    assert result.status == 1
    assert "already in use; choose another with --port" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules a=b c=d", "lora_modules needs an engine that takes adapters; add --enable-lora"),
        ("--served-modle-name a", "did you mean --served-model-name"),
        ("--tool-call-parser mistrel", "did you mean mistral"),
        ("--api-key=", "API key is empty"),
        ("--port 70000", "port"),
        ("--ssl-certfile /no/such.pem", "do not load"),
    ],
)
def test_a_bad_flag(command, flags, cause):
    result = command("serve", "/no/such/model", *flags.split())
    assert result.status == 2
    assert cause in result.err


@pytest.mark.parametrize("place", ["FUSEPLANE_API_KEY", "VLLM_API_KEY", "api-key:", "api_key: []", "api-key: ''"])
def test_an_empty_key_does_not_start_an_open_server(command, tmp_path, monkeypatch, place):
    monkeypatch.setenv(place if place.isupper() else "UNREAD", "")
    (tmp_path / "a.yaml").write_text("" if place.isupper() else place)
    result = command("serve", "/no/such/model", "--port", 0, "--config", tmp_path / "a.yaml")
    assert result.status == 2 and "API key is empty" in result.err


@pytest.mark.slow
def test_a_model_that_does_not_load():
    with Served("/no/such/model", waits=False) as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.log.startswith("fuseplane: error: ")
        assert len(server.log.splitlines()) == 1


def test_health_fails_until_ready_and_an_early_request_waits(tiny_llama, tmp_path):
    folder = copy_model(tiny_llama, tmp_path / "model", tokenizer_config={"chat_template": None})
    with Served(folder, key="sk-env", env={"VLLM_API_KEY": "sk-env"}, waits=False) as server:
        ((_, server.port),) = wait_for(lambda: listening(server.process.pid))
        health, early = server.begin("/health"), server.begin(COMPLETIONS, {"prompt": "it"})
        assert server.finish(health).body["error"]["code"] == "starting"
        usage = server.finish(early).body["usage"]
        assert server.ask("/health").status == 200
        metrics = server.metrics()  # the warm-up has left no trace
        assert metrics["generation_tokens_total"] == usage["completion_tokens"]
        assert metrics["prompt_tokens_total"] == metrics["prefix_cache_queries_total"] == usage["prompt_tokens"]
        assert server.ask("/version", headers={}).status == 401
        answer = server.ask(CHAT, {"messages": HI})
        assert answer.status == 400
        assert "--chat-template" in answer.body["error"]["message"]


@pytest.mark.slow
def test_sigterm_while_loading_exits_0(tiny_llama):
    with Served(tiny_llama, waits=False) as server:
        ((_, server.port),) = wait_for(lambda: listening(server.process.pid))
        server.ask("/health")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_sigterm_drains_and_exits_0(long_llama):
    flags = "--dtype float32 -tp 1 --max-model-len 130000 --enable-prefix-caching --enable-auto-tool-choice"
    template = "{{ tools }}" + CHAT_TEMPLATE
    with Served(long_llama, *flags.split(), "--max-num-seqs", 1, "--chat-template", template) as server:
        tools = [{"type": "function", "function": {"name": "time"}}]
        assert "format that is not known" in server.ask(CHAT, {"messages": HI, "tools": tools}).body["error"]["message"]
        blocker = server.begin(COMPLETIONS, ENDLESS)
        server.wait_for_metrics(num_requests_running=1)
        whole, streamed = (
            server.begin(COMPLETIONS, ENDLESS | {"max_tokens": 50, "stream": on}) for on in (False, True)
        )
        server.wait_for_metrics(num_requests_waiting=2)
        server.process.terminate()
        wait_for(lambda: not listening(server.process.pid))
        blocker.close()
        assert server.finish(whole).body["usage"]["completion_tokens"] == 50
        assert server.finish(streamed).body[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["timeout", "second signal"])
def test_a_drain_can_be_cut_short(long_llama, how):
    with Served(long_llama, "--shutdown-timeout", 1 if how == "timeout" else 9999) as server:
        whole, streamed = (server.begin(COMPLETIONS, ENDLESS | {"stream": on}) for on in (False, True))
        stalled = server.begin(COMPLETIONS, b"{", {"content-length": "100"})
        server.wait_for_metrics(num_requests_running=2)
        server.process.terminate()
        if how == "second signal":
            wait_for(lambda: "stopping" in server.log)
            server.process.send_signal(signal.SIGINT)
        assert "shut down" in server.finish(streamed).body[-1]["error"]["message"]
        assert server.finish(whole).status == 503
        assert server.process.wait(60) == 0
        stalled.close()


@pytest.mark.slow
def test_a_client_that_stalls_for_too_long_is_dropped(long_llama):
    with Served(long_llama, "--client-timeout", 1) as server:
        assert server.ask(COMPLETIONS, b"{", {"content-length": "100"}).status == 408
        whole, half = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n", b"POST /v1/completions HTTP/1.1\r\nhost:"
        for first, second in ((b"", b""), (b"", half), (whole, half)):
            with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:  # under keep-alive
                connection.sendall(first)
                assert not first or connection.recv(4096).startswith(b"HTTP/1.1 200")
                connection.sendall(second)
                assert connection.recv(4096) == b""
        stalled = server.begin(COMPLETIONS, ENDLESS | {"stream": True}, receive_bytes=4096)
        server.wait_for_metrics(**{"request_success_total.abort": 1, "kv_cache_usage_perc": 0})
        stalled.close()


@pytest.mark.slow
def test_preemptions_are_counted(tiny_llama):
    with Served(tiny_llama, "--num-gpu-blocks-override", 8) as server:
        answer = server.ask(COMPLETIONS, {"prompt": ["it", "the", "cat"], "max_tokens": 100, "ignore_eos": True})
        metrics = server.wait_until_idle()
        assert metrics["num_preemptions_total"] > 0
        assert metrics["generation_tokens_total"] == answer.body["usage"]["completion_tokens"] == 300


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https(tiny_llama, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with Served(tiny_llama, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        context = ssl.create_default_context(cafile=certificate)
        assert server.url.startswith("https:")
        with urllib.request.urlopen(f"{server.url}/health", context=context, timeout=PATIENCE) as response:
            assert response.status == 200


def workers_of(server):
    """In the order of their ranks."""
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


@pytest.mark.slow
def test_a_signal_to_every_process_drains_two_ranks(long_llama):
    with Served(long_llama, "-tp", 2, "--max-num-seqs", 1) as server:
        workers, blocker = workers_of(server), server.begin(COMPLETIONS, ENDLESS)
        server.wait_for_metrics(num_requests_running=1)
        queued = server.begin(COMPLETIONS, ENDLESS | {"max_tokens": 50})
        server.wait_for_metrics(num_requests_waiting=1)
        for pid in (*workers, server.process.pid):
            os.kill(pid, signal.SIGTERM)
        wait_for(lambda: "stopping" in server.log)
        blocker.close()
        assert server.finish(queued).body["usage"]["completion_tokens"] == 50
        assert server.process.wait(PATIENCE) == 0
        assert_gone(workers)


@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [True, False], ids=["in mid-stream", "idle"])
def test_rank_1_is_killed(long_llama, is_busy):
    with Served(long_llama, "-tp", 2) as server:
        workers = workers_of(server)
        requests = [server.begin(COMPLETIONS, ENDLESS | {"stream": on}) for on in (False, True) if is_busy]
        server.wait_for_metrics(num_requests_running=len(requests))
        os.kill(workers[1], signal.SIGKILL)
        health = wait_for(lambda: (answer := server.ask("/health")).status != 200 and answer)
        assert health.status == 503
        assert "rank 1" in health.body["error"]["message"]
        if is_busy:
            whole, streamed = map(server.finish, requests)
            assert whole.status == 503
            assert whole.body == streamed.body[-1] == health.body
        assert server.process.wait(PATIENCE) == 1
        assert "fuseplane: error: the engine is dead, because rank 1 was killed by SIGKILL" in server.log
        assert_gone(workers)
