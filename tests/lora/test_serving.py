"""Choosing an adapter by `model`, on the server and in a batch file."""

import json
import shutil

import pytest

from fuseplane.errors import SettingsError
from fuseplane.serving.app import Service, make_app
from fuseplane.serving.settings import ServerSettings
from support.models import copy_model
from support.requests import complete, greedy
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Served

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HELLO = [{"role": "user", "content": "the cat"}]
TEXT = {"prompt": "the cat", "temperature": 0, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_llama, adapters, tmp_path_factory):
    model = copy_model(
        tiny_llama, tmp_path_factory.mktemp("long") / "model", config={"max_position_embeddings": 1 << 17}
    )
    modules = f"first={adapters[0].folder}", json.dumps({"name": "second", "path": str(adapters[1].folder)})
    flags = "--served-model-name", "base", "--enable-lora", "--engine-process", "--lora-modules", *modules
    with Served(model, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as served:
        yield served


def text_of(server, model):
    return server.ask(COMPLETIONS, TEXT | {"model": model}).body["choices"][0]["text"]


@pytest.mark.slow
def test_every_route_takes_an_adapter_as_its_model(server, make_llm, tiny_llama, adapters):
    listed = [(one["id"], one.get("parent")) for one in server.ask("/v1/models").body["data"]]
    assert listed == [("base", None), ("first", "base"), ("second", "base")]
    assert server.ask("/v1/models/second").body["id"] == "second"
    for name, folder in {"base": tiny_llama, "first": adapters[0].folder, "second": adapters[1].folder}.items():
        merged, common = make_llm(folder), {"model": name, "temperature": 0}
        assert text_of(server, name) == complete(merged, "the cat", greedy(20)).text
        expected = merged.chat(HELLO, greedy(ignore_eos=False), use_tqdm=False)[0].outputs[0].text
        chat, message = (
            server.ask(url, common | {"messages": HELLO, "max_tokens": 8}).body for url in (CHAT, MESSAGES)
        )
        response = server.ask(RESPONSES, common | {"input": HELLO, "max_output_tokens": 8}).body
        assert chat["model"] == message["model"] == response["model"] == name
        assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == expected
        assert response["output"][0]["content"][0]["text"] == expected


@pytest.mark.slow
def test_replacing_and_unloading_reach_no_request_that_has_arrived(server, adapters, tmp_path):
    first, second = text_of(server, "first"), text_of(server, "second")
    body = {"lora_name": "live", "lora_path": str(shutil.copytree(adapters[0].folder, tmp_path / "live"))}
    assert server.ask(LOAD, body).status == 200
    assert [server.ask(LOAD, body | {"lora_name": name}).status for name in ("live", "base", "")] == [400] * 3
    holder = server.begin(COMPLETIONS, TEXT | {"model": "live", "max_tokens": 120_000, "stream": True})
    server.wait_for_metrics(num_requests_running=1)
    waiting = []
    for name in ("second", "live", "live"):
        if len(waiting) == 2:
            shutil.copytree(adapters[1].folder, tmp_path / "live", dirs_exist_ok=True)
            assert server.ask(LOAD, body | {"load_inplace": True}).status == 200
        waiting.append(server.begin(COMPLETIONS, TEXT | {"model": name}))
        server.wait_for_metrics(num_requests_waiting=len(waiting))
    shutil.rmtree(tmp_path / "live")
    calls = (UNLOAD, body), (UNLOAD, body), (COMPLETIONS, TEXT | {"model": "live"}), (LOAD, body)
    statuses = [server.ask(*call).status for call in calls]
    assert statuses == [200, 404, 404, 400] and server.metrics()["num_requests_running"] == 1
    holder.close()
    assert [server.finish(one).body["choices"][0]["text"] for one in waiting] == [second, first, second]


def test_by_default_no_route_loads_an_adapter():
    assert {LOAD, UNLOAD}.isdisjoint(make_app(Service(), ServerSettings()).openapi()["paths"])
    for module in ("nameless", "=path", '{"name": "a"}', "{", 3):
        with pytest.raises(SettingsError, match="write it as NAME=PATH"):
            ServerSettings(lora_modules=[module])


def test_a_batch_file_names_adapters_and_resumes_only_with_the_same(command, make_llm, tiny_llama, adapters, tmp_path):
    def run(model, *flags):
        return command("run-batch", model, "-i", source, "-o", target, *flags)

    def texts():
        rows = map(json.loads, target.read_text().splitlines())
        return [row["response"]["body"]["choices"][0]["text"] for row in rows]

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows = [{"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": TEXT | {"model": name}} for name in "ab"]
    source.write_text("\n".join(map(json.dumps, rows)))
    first, second, third = (one.folder for one in adapters)
    expected = [complete(make_llm(folder), "the cat", greedy(20)).text for folder in (first, second)]
    assert run(tiny_llama, "--enable-lora", "--lora-modules", f"a={first}", f"b={second}").status == 0
    assert texts() == expected
    assert run(tiny_llama, "--enable-lora", "--lora-modules", f"b={second}", f"a={first}").status == 0
    assert run(tiny_llama, "--enable-lora", "--lora-modules", f"a={first}", f"b={third}").status != 0
    target.unlink()
    assert run(shutil.copytree(first, tmp_path / "merged"), "--served-model-name", "a", "b").status == 0
    assert texts() == expected[:1] * 2
    shutil.copytree(second, tmp_path / "merged", dirs_exist_ok=True)
    assert run(tmp_path / "merged", "--served-model-name", "a", "b").status != 0
