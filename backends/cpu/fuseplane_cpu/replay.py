"""Capturing a step as segments of native instructions, with no Python inside a segment.

Every activation has a fixed buffer, at the size of the largest step. Instructions read the number of rows when they
run, so one graph serves every step, and nothing is padded. A piecewise graph runs each splitting op as a
segment of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import cast

import torch

from fuseplane.backend import Call, CUDAGraphMode, Program, Runtime, Slot, TensorSpec
from fuseplane_cpu.instruction import Instruction
from fuseplane_cpu.memory import Arena
from fuseplane_cpu.native import NativeCall, row_count
from fuseplane_cpu.runtime import CpuRuntime


class CapturedStep:
    def __init__(self, program: Program, runtime: Runtime) -> None:
        self._step = program.step
        counts = {rows: row_count(0) for rows in program.step.counts}
        self._counts = {rows: count.numpy().data for rows, count in counts.items()}
        buffers = _assign_buffers(program)
        self._outputs = tuple(buffers[slot] for slot in program.outputs)

        def encode(call: Call) -> list[Instruction]:
            args = {**{name: buffers[slot] for name, slot in call.inputs.items()}, **call.constants}
            outputs = [buffers[slot] for slot in call.outputs]
            return cast(NativeCall, call.run).encode(counts[call.outputs[0].spec.rows], outputs, args)

        encoded = [
            (call, encode(call) if isinstance(call.run, NativeCall) else [])
            for call in program.calls
            if not call.is_view
        ]

        def link(piecewise: bool) -> list[Callable[[], None]]:
            segments: list[Callable[[], None]] = []
            for (is_native, _), run in groupby(encoded, lambda one: (bool(one[1]), piecewise and one[0].is_split)):
                if is_native:
                    segments.append(cast(CpuRuntime, runtime).link([one for _, several in run for one in several]))
                else:
                    segments += [partial(_run_in_python, call, buffers, program) for call, _ in run]
            return segments

        mode = program.capture_mode
        self.segments = link(piecewise=mode == CUDAGraphMode.PIECEWISE)  # of a step in which every sequence decodes
        self.mixed_segments = link(piecewise=True) if mode == CUDAGraphMode.FULL_AND_PIECEWISE else self.segments
        self._run_mixed = program.run_eagerly if mode == CUDAGraphMode.FULL_DECODE_ONLY else None

    def __call__(self) -> tuple[torch.Tensor, ...]:
        is_mixed = self._step.num_tokens > self._step.num_seqs
        if is_mixed and self._run_mixed:
            return self._run_mixed()
        for rows, count in self._step.counts.items():
            self._counts[rows][0] = count
        for segment in self.mixed_segments if is_mixed else self.segments:
            segment()
        return self._outputs


def _assign_buffers(program: Program) -> dict[Slot, torch.Tensor]:
    """A dead activation's buffer passes to the next one of its shape, while it is still in the processor's cache."""
    buffers = dict(program.inputs)
    owned: set[Slot] = set()
    idle: defaultdict[TensorSpec, list[torch.Tensor]] = defaultdict(list)
    arena, capacity = Arena(), program.step.capacity

    def allocate(spec: TensorSpec) -> torch.Tensor:
        return arena.take(spec.num_bytes(capacity)).view(spec.dtype).view(spec.shape(capacity))

    for call in program.calls:
        reused = call.inputs[call.run.overwrites] if isinstance(call.run, NativeCall) and call.run.overwrites else None
        if call.is_view:
            buffers.update(zip(call.outputs, call(buffers), strict=True))
        elif reused in owned and reused in call.releases:
            buffers[call.outputs[0]] = buffers[reused]
            owned ^= {reused, call.outputs[0]}
        else:
            owned.update(call.outputs)
            for slot in call.outputs:
                spec = slot.spec
                spare = idle[spec]
                buffers[slot] = spare.pop() if spare else allocate(spec)
        for slot in owned.intersection(call.releases):
            idle[slot.spec].append(buffers[slot])
    return buffers


def _run_in_python(call: Call, buffers: dict[Slot, torch.Tensor], program: Program) -> None:
    """Any other kernel: a reference, or a plugin's."""
    counts = program.step.counts
    results = call({slot: buffers[slot][: counts[slot.spec.rows]] for slot in call.inputs.values()})
    for slot, result in zip(call.outputs, results, strict=True):
        buffers[slot][: counts[slot.spec.rows]].copy_(result)
