"""AITER's custom all-reduce on two real processes, over the stand-in."""

import multiprocessing
import socket
from contextlib import closing

import pytest
import torch
from rocm.libraries import Library, assert_binds
from rocm.rig import Gpu

from fuseplane import ops
from fuseplane.backend import Placement
from fuseplane.worker.distributed.group import LOOPBACK, join_groups
from fuseplane_emulator.aiter.all_reduce import CustomAllreduce
from fuseplane_emulator.interpreter import interpreting
from support.evidence import BOUND
from support.native import activations, assert_rounding_apart

NAME, ARCHITECTURES = "aiter_all_reduce_rms_norm", ("gfx942", "gfx950")
WIDTH = 512  # the least that it takes


class Watched:
    """A communicator whose calls are bound to the recorded signatures. It declines more than 100 rows."""

    def __init__(self, log, *args, **keywords):
        assert_binds("CustomAllreduce.__init__", CustomAllreduce, args, keywords)
        self._log, self._inner = log, CustomAllreduce(*args, **keywords)
        self._inner.max_size = 100 * WIDTH * 2

    def __getattr__(self, name):
        def call(*args, **keywords):
            assert_binds(f"CustomAllreduce.{name}", getattr(self._inner, name), args, keywords)
            result = getattr(self._inner, name)(*args, **keywords)
            self._log.append((name, keywords.get("use_1stage"), result is not None))
            return result

        return call


def check_rank(group, architecture):
    log, library = [], Library(architecture)
    library.CustomAllreduce = lambda *args, **keywords: Watched(log, *args, **keywords)
    gpu = Gpu(library, {}, BOUND, placement=Placement(group.rank, 2, group.rank, 2))
    for rows, dtype, has_residual in (
        (3, torch.bfloat16, False),
        (90, torch.float16, True),
        (101, torch.bfloat16, True),
    ):
        torch.manual_seed(0)
        args = {"residual": activations(rows, WIDTH, dtype) if has_residual else None, "group": group, "eps": 0.5}
        args |= {"x": activations(rows, WIDTH, dtype, 1 + group.rank), "weight": torch.rand(WIDTH).to(dtype)}
        with interpreting():
            actual, expected = gpu.on_both(ops.all_reduce_rms_norm, None, round_first=False, **args)
        assert torch.equal(actual[0], expected[0])
        assert_rounding_apart(actual[1], expected[1])
    gpu.runtime.close()
    fused = "custom_fused_ar_rms"
    assert log == [(fused, True, True), (fused, False, True), (fused, False, False), ("close", None, False)]


def run_rank(rank, address, listener):
    group = join_groups(Placement(rank, 2, rank, 2), "gloo", address, listener)
    for architecture in ARCHITECTURES:
        check_rank(group, architecture)


@pytest.mark.slow
def test_fused_and_declined_calls_on_rocm(checked, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # the ranks import this module by its name from there
    context = multiprocessing.get_context("spawn")
    with closing(socket.create_server((LOOPBACK, 0))) as listener:
        address = listener.getsockname()
        ranks = [context.Process(target=run_rank, args=(rank, address, None if rank else listener)) for rank in (0, 1)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
            assert [process.exitcode for process in ranks] == [0, 0]
        finally:
            for process in ranks:
                process.kill()
    checked[BOUND] += [(NAME, "16", Gpu(Library(one), {}, BOUND).device) for one in ARCHITECTURES]
