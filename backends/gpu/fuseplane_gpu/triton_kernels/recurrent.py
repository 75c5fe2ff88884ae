"""The ops that carry a state from token to token.

Only the device knows the sequences' lengths. So a grid has enough programs to fill the GPU, and they share out the
sequences or tiles that they find.

flash-linear-attention's kernels do not fit an engine. They return only a sequence's last state, where snapshots and
draft tokens need others; they take dense states, so a gather and a scatter would triple a decode step's traffic; and
the host sizes their grids from the lengths, which a CUDA graph cannot hold.

A NaN stays in its sequence, but within a chunk it can reach that sequence's earlier tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseplane.backend import Site, StateLayer, States
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels.device.convolution import conv_kernel
from fuseplane_gpu.triton_kernels.device.scan import scan_chunks_kernel, scan_prepare_kernel, scan_step_kernel
from fuseplane_gpu.triton_kernels.operands import Rows, ceil_div, is_batch_invariant, power_of_two, rows_of

LONGEST_STEPPED = 16  # tokens of a sequence. That covers draft tokens, each of which has a target
_DEEPEST_CHUNKED = 128  # a chunk of longer keys does not fit shared memory
_STATE_TILE = 4096  # values in a program
_CONV_HEIGHT, _CONV_WIDTH = 16, 512
_LIGHT_PROGRAMS, _HEAVY_PROGRAMS = 32, 4  # for each multiprocessor
_LARGEST = torch.finfo(torch.float32).max


class Slots(NamedTuple):
    """`States`, with one layer's part of the pool."""

    data: Tensor
    stride: int
    sources: Tensor
    targets: Tensor
    query_starts: Tensor
    seq_count: Tensor


@dataclass(frozen=True)
class ConvForm:
    num_channels: int
    num_taps: int
    padded_taps: int
    activates: bool
    height: int  # at least the taps, so that no later tile reaches back to the source
    width: int
    most_seqs: int


class Job(NamedTuple):
    query: Rows
    key: Rows
    value: Rows
    dt: Rows
    a_log: Tensor
    dt_bias: Tensor
    out: Tensor
    beta: Rows | None = None  # of the delta rule. The rest are Mamba2's
    d: Tensor | None = None
    least_step: float | None = None
    most_step: float | None = None


class WithinChunks(NamedTuple):
    """For each token and head. A row of a matrix has a column for each token of the chunk."""

    factors: Tensor  # the logarithm of the decay since the chunk began, the key's factor, the query's, and a gap
    scores: Tensor  # how much it reads of what each token up to itself has written
    solver: Tensor | None  # turns what the chunk's first state lacks of each value into what each token writes


@dataclass(frozen=True)
class ScanForm:
    num_heads: int
    group_size: int  # heads that share their keys and queries
    key_size: int
    value_size: int
    query_scale: float
    depth: int  # of a program's part of the state
    width: int
    most_seqs: int
    is_fine: bool  # the activations are finer than bfloat16
    chunk: int  # tokens
    num_levels: int  # its logarithm
    shortest: int = LONGEST_STEPPED + 1  # that goes in chunks

    @property
    def num_parts(self) -> int:
        return self.num_heads * ceil_div(self.value_size, self.width)


def load_causal_conv(site: Site, runtime: GpuRuntime) -> Callable[..., Tensor]:
    return partial(_causal_conv, runtime)


def load_gated_delta_rule(site: Site, runtime: GpuRuntime) -> Callable[..., Tensor]:
    def run(
        query: Tensor, key: Tensor, value: Tensor, dt: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor, **rest: Any
    ) -> Tensor:
        return _scan(runtime, _job(query, key, value, dt, a_log, dt_bias)._replace(beta=rows_of(beta)), **rest)

    return run


def load_mamba2_scan(site: Site, runtime: GpuRuntime) -> Callable[..., Tensor]:
    def run(
        x: Tensor, b: Tensor, c: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor, d: Tensor, **rest: Any
    ) -> Tensor:
        least, most = (float(min(max(limit, -_LARGEST), _LARGEST)) for limit in rest.pop("dt_limits"))
        return _scan(runtime, _job(c, b, x, dt, a_log, dt_bias)._replace(d=d, least_step=least, most_step=most), **rest)

    return run


def _causal_conv(
    runtime: GpuRuntime,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activates: bool,
    states: States,
    layer: StateLayer,
) -> Tensor:
    (num_channels, _, taps), out, most_seqs = weight.shape, x.new_empty(x.shape), len(states.sources)
    tile = max(_CONV_HEIGHT, taps), min(_CONV_WIDTH, power_of_two(num_channels))
    form = ConvForm(num_channels, taps, power_of_two(taps), activates, *tile, power_of_two(most_seqs))
    most_tiles = min(len(x), most_seqs + len(x) // form.height)
    conv_kernel[_grid(runtime, ceil_div(num_channels, form.width), most_tiles, _LIGHT_PROGRAMS)](
        *(rows_of(x), weight.contiguous(), bias, out, slots_of(states, layer), form),
        num_warps=_CONV_WIDTH // 8 // runtime.device.warp_size,  # so that a thread has all taps of its channels
    )
    return out


def _job(query: Tensor, key: Tensor, value: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor) -> Job:
    return Job(rows_of(query), rows_of(key), rows_of(value), rows_of(dt), a_log, dt_bias, value.new_empty(value.shape))


def _scan(runtime: GpuRuntime, job: Job, states: States, layer: StateLayer) -> Tensor:
    form, slots, num_tokens = _scan_form(runtime, job, states, layer), slots_of(states, layer), len(job.out)
    may_be_long = num_tokens > LONGEST_STEPPED and not runtime.graphs.captures_decode
    fits_tensor_cores = job.out.itemsize == 2 and form.depth <= _DEEPEST_CHUNKED
    in_chunks = may_be_long and fits_tensor_cores and not is_batch_invariant(runtime)
    grid = _grid(runtime, form.num_parts, min(num_tokens, len(states.sources)), _LIGHT_PROGRAMS)
    num_warps = max(form.depth * form.width // 1024, 1)
    scan_step_kernel[grid](job, slots, LONGEST_STEPPED if in_chunks else num_tokens, form, num_warps=num_warps)
    if in_chunks:
        _scan_chunks(runtime, job, slots, form)
    return job.out


def _scan_chunks(runtime: GpuRuntime, job: Job, slots: Slots, form: ScanForm) -> None:
    def per_head(size: int, dtype: torch.dtype) -> Tensor:
        return job.out.new_empty(len(job.out), form.num_heads, size, dtype=dtype)

    # The delta rule's matrices lie within [-1, 1], and Mamba2's have no bound.
    dtype = torch.float32 if form.is_fine else torch.float16 if job.beta else torch.bfloat16
    solver = per_head(form.chunk, dtype) if job.beta else None
    within = WithinChunks(per_head(4, torch.float32), per_head(form.chunk, dtype), solver)
    most_seqs = min(len(job.out) // form.shortest, len(slots.sources))
    grid = _grid(runtime, form.num_heads, most_seqs + len(job.out) // form.chunk, _HEAVY_PROGRAMS)
    scan_prepare_kernel[grid](
        job, slots, within, form, num_warps=4 * form.chunk // runtime.device.warp_size, num_stages=1
    )
    form = replace(form, width=min(form.width, form.chunk // 2))
    grid = _grid(runtime, form.num_parts, most_seqs, _HEAVY_PROGRAMS)
    scan_chunks_kernel[grid](job, slots, within, form, num_warps=4, num_stages=2)


def _scan_form(runtime: GpuRuntime, job: Job, states: States, layer: StateLayer) -> ScanForm:
    """It does not depend on the step, and so neither do the step kernel's bits."""
    num_heads, key_size, value_size = layer.shape
    depth, is_fine = max(power_of_two(key_size), 16), job.out.dtype != torch.bfloat16
    # Matrices of 64 by 64 fit the registers only of the GPUs whose tensor cores read from a large shared memory.
    chunk = 64 if runtime.device.shared_bytes > 200 << 10 and not is_fine else 32
    form = ScanForm(
        num_heads=num_heads,
        group_size=num_heads * key_size // job.key.data.shape[1],
        key_size=key_size,
        value_size=value_size,
        query_scale=key_size**-0.5,
        depth=depth,
        width=max(min(_STATE_TILE // depth, power_of_two(value_size), 32), 16),
        most_seqs=power_of_two(len(states.sources)),
        is_fine=is_fine,
        chunk=chunk,
        num_levels=chunk.bit_length() - 1,
    )
    return replace(form, width=16) if form.num_parts < runtime.device.num_processors else form


def slots_of(states: States, layer: StateLayer) -> Slots:
    data = states.of(layer)
    return Slots(data, data.stride(0), states.sources, states.targets, states.query_starts, states.seq_count)


def _grid(runtime: GpuRuntime, num_parts: int, most_items: int, per_processor: int) -> tuple[int, int]:
    """The programs along the second side share out the items."""
    return num_parts, min(most_items, ceil_div(per_processor * runtime.device.num_processors, num_parts))
