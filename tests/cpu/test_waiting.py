"""PyTorch's threads stop spinning while the process is being preempted, on made-up counts."""

import itertools
import queue
import threading
import time
from pathlib import Path

import pytest

from fuseplane_cpu import waiting

THREADS = Path("/proc/self/task")


@pytest.fixture
def preemptions(monkeypatch):
    """Set `preemptions[0]` to how many there are between two looks."""
    rate = [0]
    totals = itertools.accumulate(iter(lambda: rate[0], None))
    monkeypatch.setattr(waiting, "_preemptions", lambda: next(totals))
    monkeypatch.setattr(waiting, "_WINDOW_SECONDS", 0.002)
    monkeypatch.setattr(waiting, "_HOLD_SECONDS", 0.002)
    return rate


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_pool_larger_than_the_machine_is_held_only_while_the_cores_are_shared(preemptions):
    started = queue.Queue()
    limiter = waiting.SpinLimiter(lambda count: started.put((count, threading.current_thread())), 2, 8)
    with pytest.raises(queue.Empty):
        started.get(timeout=0.05)
    for end in (lambda: preemptions.__setitem__(0, 0), limiter.close):
        preemptions[0] = 1000
        count, holder = started.get(timeout=30)
        holder.join(0.05)
        assert count == 9 and holder.is_alive()
        end()
        holder.join(30)
        assert not holder.is_alive()


@pytest.mark.skipif(not THREADS.is_dir(), reason="it counts threads in /proc")
def test_an_engine_starts_real_threads_and_ends_them_when_it_closes(make_llm, preemptions):
    llm = make_llm(additional_config={"cpu": {"num_threads": 2}})
    before = set(THREADS.iterdir())
    preemptions[0] = 1000
    wait_until(lambda: len(set(THREADS.iterdir()) - before) > waiting.num_processors())
    llm.close()
    wait_until(lambda: set(THREADS.iterdir()) <= before)
