"""Ray across two network namespaces, whose one link is then cut. Neither has a route to anywhere else."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support.families import family_config
from support.models import save_model
from support.processes import assert_gone, is_running
from support.requests import complete, greedy, tokens
from support.serving import wait_for

pytestmark = pytest.mark.slow
TIMEOUT = 4  # worker_timeout
# Ray's API server asks the clouds' metadata addresses where it is, even with reports off. Nothing here needs it.
RAY = """
from ray._private.node import Node
from ray.scripts.scripts import main
Node.start_api_server = lambda *_, **__: None
main()
"""
PROGRAM = """
import asyncio, json, sys
from fuseplane import AsyncLLM, SamplingParams
from fuseplane.errors import EngineDeadError

async def main(llm, replicas):
    def generate(max_tokens, replica):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        return llm.generate({"prompt_token_ids": [9, 10, 11]}, params, data_parallel_rank=replica)

    async def ending(outputs):
        try:
            return [output async for output in outputs][-1].outputs[0]
        except EngineDeadError as error:
            return error

    answers = [(await ending(generate(8, replica))).token_ids for replica in replicas]
    endless = [generate(100_000, replica) for replica in replicas]
    for outputs in endless:
        await anext(outputs)
    print(json.dumps(answers), flush=True)
    tasks = [asyncio.create_task(ending(outputs)) for outputs in endless]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(0.5)
    print(json.dumps([str(task.result()) for task in tasks if task.done()]), flush=True)

settings = json.loads(sys.argv[1])
with AsyncLLM(**settings) as llm:
    asyncio.run(main(llm, range(settings.get("data_parallel_size", 1))))
"""


def ip(*words):
    return subprocess.check_output(["ip", *words], text=True)


class Host:
    def __init__(self, name, address, folder, stack):
        self.name, self.address, self._folder, self._stack = f"fuseplane-{os.getpid()}-{name}", address, folder, stack
        ip("netns", "add", self.name)
        stack.callback(ip, "netns", "delete", self.name)
        ip("-n", self.name, "link", "set", "lo", "up")

    def start(self, code, *args, **options):
        """Python, with no name server and no proxy."""
        script = 'mount --bind "$0" /etc/nsswitch.conf && exec "$@"'
        command = ["ip", "netns", "exec", self.name, "sh", "-c", script, self._folder / "nsswitch.conf"]
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env.pop("RAY_AUTH_MODE", None)  # Ray sets it in this process when an earlier test starts a cluster
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self._folder), "RAY_ADDRESS": "10.23.0.1:6379"}
        process = subprocess.Popen([*command, sys.executable, "-c", code, *args], env=env, text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(self.kill_all)
        return process

    def set_link(self, state):
        ip("-n", self.name, "link", "set", "wire", state)

    def pids(self, marks=("",)):
        """Of its processes whose command lines have any of these words."""
        found = []
        for pid in map(int, ip("netns", "pids", self.name).split()):
            with suppress(OSError):
                line = Path(f"/proc/{pid}/cmdline").read_text()
                found += [pid] * (is_running(pid) and any(mark in line for mark in marks))
        return found

    def kill_all(self):
        for pid in (pids := self.pids()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert_gone(pids)

    def counter(self, name):
        names, values = ip("netns", "exec", self.name, "cat", "/proc/net/snmp").splitlines()[:2]
        return int(values.split()[names.split().index(name)])


@pytest.fixture(scope="module")
def hosts():
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux, root and iproute2")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Ray's sockets need a short path
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        try:
            near, far = Host("near", "10.23.0.1", folder, stack), Host("far", "10.23.0.2", folder, stack)
        except subprocess.CalledProcessError:
            pytest.skip("this root may not make network namespaces")
        ip("-n", near.name, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far.name)
        for host in (near, far):
            ip("-n", host.name, "address", "add", f"{host.address}/30", "dev", "wire")
            host.set_link("up")
        for host, role in ((near, "--head --include-dashboard=false"), (far, f"--address={near.address}:6379")):
            flags = f"--node-ip-address={host.address} --num-cpus=1 --object-store-memory={80 << 20}"
            assert not host.start(RAY, "start", "--disable-usage-stats", *role.split(), *flags.split()).wait()
        yield near, far


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    config = family_config("mixtral", max_position_embeddings=1 << 17)
    return save_model(config, tmp_path_factory.mktemp("mixture"))


@pytest.mark.parametrize(
    ("layout", "num_failures"),
    [
        ({"tensor_parallel_size": 2}, 1),
        ({"pipeline_parallel_size": 2}, 1),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, 2),
        ({"data_parallel_size": 2}, 1),  # the near replica's request goes on
    ],
    ids=["TP", "PP", "DP x EP", "DP"],
)
def test_cutting_the_link(hosts, mixture, make_llm, layout, num_failures):
    near, far = hosts
    expected = complete(make_llm(mixture), tokens([9, 10, 11]), greedy()).token_ids
    settings = {"model": str(mixture), "distributed_executor_backend": "ray", "worker_timeout": TIMEOUT} | layout
    strays = [host.counter("OutNoRoutes") for host in hosts]
    program = near.start(PROGRAM, json.dumps(settings), stdout=subprocess.PIPE)
    assert json.loads(program.stdout.readline()) == [expected] * layout.get("data_parallel_size", 1)
    assert [len(host.pids(["ray::_Actor"])) for host in hosts] == [1, 1]
    assert [host.counter("OutNoRoutes") for host in hosts] == strays  # nothing has tried any other address

    far.set_link("down")
    try:
        begin, failures = time.monotonic(), json.loads(program.stdout.readline())
        assert time.monotonic() - begin < 5 * TIMEOUT  # left to itself, TCP would take a quarter of an hour
        assert len(failures) == num_failures
        assert all("rank" in failure for failure in failures)
        assert program.wait(60) == 0
        wait_for(lambda: not any(host.pids(["ray::_Actor", "fuseplane."]) for host in hosts))
    finally:
        far.set_link("up")
