"""The workers' lives: how they start, and what happens when they or the engine end badly."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fuseplane import SamplingParams
from fuseplane.errors import EngineDeadError, SettingsError
from fuseplane_cpu.limits import Limits
from support.processes import LOOPBACK, assert_gone, listening

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")
LONG = SamplingParams(max_tokens=400, ignore_eos=True, temperature=0)
SHORT = SamplingParams(max_tokens=5, ignore_eos=True, temperature=0)
# A kernel for one op, in which rank 1 misbehaves at its fifth call.
FAULTY = """
import time
from fuseplane import ops

def load(site, runtime):
    calls = []
    def take_rows(**args):
        calls.append(None)
        if site.device.placement.rank == 1 and len(calls) == 5:
            {fault}
        return ops.take_rows(**args)
    return take_rows

@hookimpl
def fuseplane_kernels(device):
    return [Kernel("faulty", "take_rows", load, priority=9)]
"""


def pids_of(llm):
    return list(llm.engine.core.runner.workers.launch.pids)


def after_steps(llm, count, action):
    step, done = llm.engine.step, []

    def counted():
        done.append(None)
        if len(done) == count:
            action()
        return step()

    llm.engine.step = counted


def assert_dead(llm, pids, cause):
    for call in (
        lambda: llm.generate("the cat", LONG, use_tqdm=False),
        llm.engine.check_health,
        lambda: llm.generate("it"),
    ):
        with pytest.raises(EngineDeadError, match=cause):
            call()
    assert_gone(pids)


@pytest.mark.parametrize("disabled", [[], pytest.param(["cpu_shared_*"], marks=pytest.mark.slow)], ids=["shm", "gloo"])
@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_rank_that_is_killed_or_stopped_in_mid_stream(make_llm, forked_workers, rank, number, disabled):
    llm = make_llm(tensor_parallel_size=2, worker_timeout=2, disabled_kernels=disabled)
    pids = pids_of(llm)
    after_steps(llm, 3, lambda: os.kill(pids[rank], number))
    assert_dead(llm, pids, f"rank {rank} has (exited|made no progress)")


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)])
def test_a_stage_that_is_killed_or_stopped_in_mid_stream(make_llm, forked_workers, rank, number):
    llm = make_llm(pipeline_parallel_size=2, worker_timeout=2)
    pids = pids_of(llm)
    after_steps(llm, 3, lambda: os.kill(pids[rank], number))
    assert_dead(llm, pids, f"rank {rank} has (exited|made no progress)")


def test_a_rank_that_dies_while_idle_fails_the_health_check(make_llm, forked_workers):
    llm = make_llm(tensor_parallel_size=2)
    llm.engine.check_health()
    os.kill(pids_of(llm)[1], signal.SIGKILL)
    assert_gone(pids_of(llm)[1:])
    with pytest.raises(EngineDeadError, match="rank 1"):
        for _ in range(600):  # its exit can be reported a moment after it is gone
            llm.engine.check_health()
            threading.Event().wait(0.05)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("time.sleep(1000)", "rank 1 has made no progress"),
        ("raise ArithmeticError('made up')", r"(?s)rank 1 failed.*Traceback.*in take_rows.*ArithmeticError: made up"),
    ],
    ids=["hangs", "raises"],
)
@pytest.mark.slow
def test_workers_find_our_plugins_and_report_their_faults(make_llm, install_backend, fault, cause):
    install_backend("faulty", FAULTY.format(fault=fault))
    llm = make_llm(tensor_parallel_size=2, worker_timeout=2)
    assert_dead(llm, pids_of(llm), cause)


@pytest.mark.slow
def test_a_slow_step_is_not_taken_for_a_hang(make_llm, install_backend):
    install_backend("slow", FAULTY.format(fault="time.sleep(3)").replace("rank == 1", "rank >= 0"))
    (output,) = make_llm(tensor_parallel_size=2, worker_timeout=2).generate("the cat", SHORT, use_tqdm=False)
    assert len(output.outputs[0].token_ids) == 5


@pytest.mark.parametrize("axis", ["tensor", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_ctrl_c_leaves_the_ranks_in_step(make_llm, forked_workers, axis):
    llm = make_llm(**{f"{axis}_parallel_size": 2})
    (expected,) = llm.generate("the cat", SHORT, use_tqdm=False)
    for delay in range(1, 20):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay / 1000, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                llm.generate("the dog", LONG, use_tqdm=False)
        assert llm.generate("the cat", SHORT, use_tqdm=False)[0].outputs == expected.outputs


@pytest.mark.slow
def test_ranks_listen_on_loopback_have_their_own_cores_and_leave_nothing(make_llm):
    segments = set(Path("/dev/shm").iterdir())
    llm = make_llm(tensor_parallel_size=2)
    llm.generate("the cat", SHORT, use_tqdm=False)
    pids = pids_of(llm)
    ports = listening(pids[0]) | listening(pids[1])
    assert ports and {address for address, _ in ports} <= LOOPBACK
    if len(Limits().cores()) > 1:
        assert not os.sched_getaffinity(pids[0]) & os.sched_getaffinity(pids[1])
    assert set(Path("/dev/shm").iterdir()) <= segments
    llm.close()
    assert_gone(pids)
    assert not ports & listening()


SCRIPT = """
import os, signal, sys, threading
from fuseplane import LLM, SamplingParams

print("started", flush=True)
llm = LLM(sys.argv[1], tensor_parallel_size=2)
pids = llm.engine.core.runner.workers.launch.pids
print(*pids, flush=True)
llm.generate("the cat", SamplingParams(max_tokens=3))
if sys.argv[2] != "ends":
    threading.Timer(0.1, os.kill, [os.getpid() if sys.argv[2] == "is killed" else pids[1], signal.SIGKILL]).start()
    while True:
        llm.generate("the cat", SamplingParams(max_tokens=400, ignore_eos=True), use_tqdm=False)
"""


@pytest.mark.parametrize(("ending", "status"), [("ends", 0), ("is killed", -signal.SIGKILL), ("loses a rank", 1)])
@pytest.mark.slow
def test_a_script_without_a_guard_runs_once_and_leaves_no_worker(tiny_llama, tmp_path, ending, status):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", tiny_llama, ending], capture_output=True, text=True, timeout=180
    )
    first, pids = done.stdout.splitlines()
    assert (first, done.returncode) == ("started", status)
    assert ("rank 1 was killed by SIGKILL" in done.stderr) == (ending == "loses a rank")
    assert_gone(pids.split())


def test_without_ray_the_flag_says_what_to_install(make_llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingsError, match="pip install ray"):
        make_llm(tensor_parallel_size=2, distributed_executor_backend="ray")


@pytest.mark.parametrize(
    ("num_ranks", "expected"),
    [(1, [range(12)]), (2, [range(6), range(6, 12)]), (3, [range(6), range(6, 9), range(9, 12)]), (14, [()] * 14)],
)
def test_ranks_get_whole_cores_and_never_straddle_a_numa_node(tmp_path, monkeypatch, num_ranks, expected):
    """Two nodes of six cores. CPUs n and n + 12 are one core's threads, and the nodes take turns."""
    for cpu in range(24):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 12},{cpu % 12 + 12}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(24)))
    cores = [[cpu, cpu + 12] for cpu in (*range(0, 12, 2), *range(1, 12, 2))]
    found = [[core.cpus for core in Limits(tmp_path).cores_of_rank(rank, num_ranks)] for rank in range(num_ranks)]
    assert found == [[cores[index] for index in own] for own in expected]
