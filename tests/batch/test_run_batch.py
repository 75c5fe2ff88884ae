import asyncio
import signal
import subprocess
import sys
import time

import pytest

from fuseplane import AsyncLLM
from fuseplane.engine.engine import Engine
from fuseplane.serving import batch, batch_input
from fuseplane.serving.api import Api
from fuseplane.serving.settings import ApiSettings
from support.models import copy_model
from support.requests import complete, greedy

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
PLAIN = {"prompt": "the cat", **GREEDY}
CHAT = {"messages": [{"role": "user", "content": "the dog"}], "seed": 1, "n": 2, "max_tokens": 6, "logprobs": True}


def numbered(count, **more):
    return [{"prompt": f"the cat {number}", **GREEDY, **more} for number in range(count)]


def test_rows_hold_what_the_server_and_the_library_answer(job, llm):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    shaped = {"prompt": "the", "seed": 2, "structured_outputs": {"regex": "[a-z]{4}"}}
    asked = [("/v1/completions", PLAIN), ("/v1/chat/completions", CHAT), ("/v1/completions", shaped)]
    envelopes = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, (url, body) in enumerate(asked)
    ]
    result = job.write([PLAIN, CHAT, {**shaped, "custom_id": "mine"}, *envelopes]).run()
    assert result.status == 0 and "6/6" in result.err and not result.out
    assert [row["custom_id"] for row in job.rows] == ["1", "2", "mine", "r0", "r1", "r2"]
    assert len({row["id"] for row in job.rows}) == 6

    with AsyncLLM(job.model) as served:
        expected = [asyncio.run(Api(served, ApiSettings()).answer(url, body, 0)) for url, body in asked]
    for row, answer in zip(job.rows, expected * 2, strict=True):
        body = row["response"]["body"]
        assert (row["error"], row["response"]["status_code"], body["choices"]) == (None, 200, answer["choices"])
        (Completion if body["object"] == "text_completion" else ChatCompletion).model_validate(body)
    assert expected[0]["choices"][0]["text"] == complete(llm, "the cat", greedy(6)).text


def test_a_responses_row_is_answered_as_the_same_chat_and_not_stored(job):
    body = {"input": "the dog", "seed": 1, "max_output_tokens": 6}
    envelopes = [{"url": "/v1/responses", "body": one} for one in (body, body | {"previous_response_id": "resp_1"})]
    assert job.write([CHAT | {"n": 1}, *envelopes]).run().status == 3
    chat, response, continued = (row["response"]["body"] for row in job.rows)
    assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert (response["store"], continued["error"]["code"]) == (False, "previous_response_not_found")


def test_each_bad_line_gets_an_error_row_and_the_rest_run(job, monkeypatch):
    for module in (batch, batch_input):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 5000)
    bad = [
        (None, "not a JSON object"),
        (b'{"prompt": "a', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": ' + b"[" * 2000 + b"]" * 2000 + b"}", "nested"),
        ({"prompt": "x" * 200_000}, "more than 5000 characters"),
        ({"prompt": "x" * 600}, "maximum context length"),
        ({}, "prompt is missing"),
        ({"prompt": "a", "max_token": 1}, "did you mean max_tokens"),
        ({"prompt": "a", "stream": True}, "leave out stream"),
        ({"prompt": "a", "model": "other"}, "does not exist"),
        ({"prompt": "a", "custom_id": []}, "custom_id is not a string"),
        ({"url": "/v1/images", "body": {}}, "is not served"),
        ({"url": "/v1/embeddings", "body": {}}, "cannot give embeddings"),
        ({"url": "/v1/completions"}, "body is missing"),
        ({"method": "GET", "body": PLAIN}, "use POST"),
        ({"body": PLAIN, "max_tokens": 3}, "not a field of an envelope"),
    ]
    result = job.write([{"prompt": "a\u2028b"}, *(line for line, _ in bad), b"", PLAIN]).run()
    first, *failed, last = job.rows
    assert result.status == 3 and f"{len(bad)} failed" in result.err
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, str(len(bad) + 3))
    for line, (row, (_, cause)) in enumerate(zip(failed, bad, strict=True), 2):
        assert (row["custom_id"], row["error"]["line"]) == (str(line), line) and row["response"]["status_code"] >= 400
        assert row["error"]["message"].startswith(f"line {line}: ") and cause in row["error"]["message"]


def test_a_torn_row_is_written_again_and_whole_rows_are_kept(job):
    assert job.write([None, *numbered(3)]).run().status == 3
    whole, expected = job.output.read_bytes(), job.results
    second = whole.index(b"\n") + 1
    for torn in (whole[:5], whole[:second], whole[: second + 30], whole[:-1], whole[:second] + bytes(300)):
        job.output.write_bytes(torn)
        assert job.run().status == 3 and job.results == expected
        assert job.output.read_bytes().startswith(torn[: torn.rfind(b"\n") + 1])


def test_a_finished_job_loads_no_model(job, monkeypatch):
    job.write([PLAIN]).run()
    before = job.output.read_bytes()
    job.input.write_text(job.input.read_text().replace("\n", "\r\n"), encoding="utf-16")
    monkeypatch.setattr(Engine, "__init__", None)
    assert job.run("--max-num-seqs", 3).status == 0 and job.output.read_bytes() == before


def test_no_other_jobs_output_is_touched(job, tmp_path):
    job.write(numbered(3)).run()
    rows = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(rows[0] + rows[1][:60])
    job.assert_refused("other model settings", "--dtype", "bfloat16")
    job.write([*numbered(2), PLAIN]).assert_refused("before it changed")
    job.write(numbered(3))
    for content, cause in [
        (b"notes", "not this job's output"),
        (b"\0" * 100, "not this job's output"),
        (b'{"id":"batch_req_123","custom_id":"1"}', "another job"),
        (rows[0] + rows[2], "line 2 of"),
        (rows[1], "line 1 of"),
        (rows[0] + rows[1][:70] + b"\n" + rows[2], "line 2 of"),
    ]:
        job.output.write_bytes(content)
        job.assert_refused(cause)
    job.output.write_bytes(rows[0])
    job.model = copy_model(job.model, tmp_path / "other")
    job.assert_refused("another model")


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_the_input_is_never_the_output(job, link):
    job.write([PLAIN])
    if link:
        getattr(job.output, link)(job.input)
    else:
        job.output = job.input
    job.assert_refused("is the input file")


def test_bad_paths_are_refused_before_the_model_loads(job, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", None)
    assert "in.jsonl cannot be read" in job.run().err and not job.output.exists()
    job.write([PLAIN]).output = job.output / "out.jsonl"
    assert "out.jsonl cannot be written" in job.run().err


def test_a_full_disk_is_named(job):
    job.write([PLAIN]).output = "/dev/full"
    result = job.run()
    assert result.status == 1 and "No space left" in result.err


def test_a_dead_engine_leaves_its_lines_for_the_next_run(job, monkeypatch):
    step = Engine.step

    def failing_step(engine):
        if job.output.stat().st_size:
            raise RuntimeError
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", failing_step)
        result = job.write(numbered(30)).run("--max-num-seqs", 2)
    assert result.status == 1 and "resumes" in result.err and 0 < len(job.rows) < 30
    assert job.run().status == 0 and [row["custom_id"] for row in job.rows] == [str(n + 1) for n in range(30)]


def test_few_rows_wait_behind_a_slow_request(job, monkeypatch):
    begun, begun_meanwhile = [], []

    async def answer(api, url, body, seed):
        begun.append(body)
        if len(begun) == 1:
            await asyncio.sleep(0.3)
            begun_meanwhile.append(len(begun))
        elif len(begun) == 100:
            raise KeyError
        return {}

    monkeypatch.setattr(Api, "answer", answer)
    monkeypatch.setattr(batch, "MAX_WAITING_ROWS", 20)
    assert job.write(numbered(200)).run("--max-num-seqs", 2).status == 3
    assert 4 <= begun_meanwhile[0] <= 24
    assert [row["response"]["status_code"] for row in job.rows] == [200] * 99 + [500] + [200] * 100


def test_settings_come_from_a_file_as_windows_saves_it(job, command, tmp_path):
    job.write([{**PLAIN, "model": "mine"}])
    text = f"model: {job.model}\r\n\r\ninput-file: {job.input}\r\nserved-model-name: mine"
    (tmp_path / "job.yaml").write_bytes(text.encode("utf-16"))
    assert command("run-batch", "--config", tmp_path / "job.yaml", "-o", job.output).status == 0
    assert job.rows[0]["response"]["body"]["model"] == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_second_run_is_refused_and_a_killed_one_resumes(job, number):
    job.write(numbered(150, max_tokens=40))
    words = [sys.executable, "-m", "fuseplane", *job.words, "--max-num-seqs", "1"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as first:
        try:
            while not (job.output.exists() and job.output.read_bytes().count(b"\n") > 2):
                assert first.poll() is None
                time.sleep(0.002)
            first.send_signal(signal.SIGSTOP)
            second = job.run()
            assert second.status == 2 and "another run is writing" in second.err
            first.send_signal(number)
            first.send_signal(signal.SIGCONT)
            assert "Traceback" not in first.communicate(timeout=120)[1] and first.returncode in (-9, 130)
        finally:
            first.kill()
    kept = job.output.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 149
    assert job.run().status == 0 and job.output.read_bytes().startswith(kept)
    resumed = job.results
    job.output.unlink()
    assert job.run().status == 0 and job.results == resumed and len(resumed) == 150
