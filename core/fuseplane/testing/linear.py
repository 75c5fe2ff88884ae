"""Linear kernels through their own methods, on each scheme, with weights in which every code occurs."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch

from fuseplane import ops
from fuseplane.backend import (
    NVFP4_ACTIVATIONS,
    LinearKernel,
    LinearTensors,
    LinearWeight,
    PackedLinear,
    QuantScheme,
    Runtime,
    WeightScheme,
)
from fuseplane.ops.quantization import code_range
from fuseplane.testing.cases import DTYPES
from fuseplane.testing.outcome import Details
from fuseplane.testing.search import reached, varied
from fuseplane.testing.subject import Subject, host_runtime
from fuseplane.testing.trials import run_trials, same_in_any_step, usual_steps
from fuseplane.worker.harness import steps
from fuseplane.worker.harness.compare import assert_agree
from fuseplane.worker.harness.rig import describe_weight, quantises_for_itself, weight_step
from fuseplane.worker.harness.steps import Rows, Spans

_WIDE_TABLE = (-128, -100, -75, -55, -40, -27, -16, -7, 1, 9, 19, 31, 46, 66, 92, 127)
_NARROW_TABLE = (-32, -25, -19, -15, -11, -8, -5, -2, 0, 3, 6, 9, 13, 17, 23, 31)
SCHEMES: dict[str, list[WeightScheme | None]] = {
    "16": [None],
    "fp8": [WeightScheme("fp8"), WeightScheme("fp8", 128, 128)],
    "fp8_static": [WeightScheme("fp8", None, rows, activations=QuantScheme("fp8", "static")) for rows in (None, 1)],
    "fp8_token": [WeightScheme("fp8", None, rows, activations=QuantScheme("fp8", "token")) for rows in (1, None)],
    "fp8_group": [
        WeightScheme("fp8", size, size, activations=QuantScheme("fp8", "group", size, power_of_two))
        for size, power_of_two in ((128, False), (64, False), (128, True))
    ],
    "int8": [WeightScheme("int8", 32, 1, "bfloat16"), WeightScheme("int8", None, 1, "float16", has_zeros=True)],
    "int8_static": [WeightScheme("int8", activations=QuantScheme("int8", "static"))],
    "int8_token": [WeightScheme("int8", activations=QuantScheme("int8", "token"))],
    "int4": [WeightScheme("int4", 128, 1, "float16", True), WeightScheme("int4", 32, 1, "bfloat16")],
    "int4_act_order": [WeightScheme("int4", 64, 1, "float16", has_zeros=True, act_order=True)],
    "nvfp4": [WeightScheme("nvfp4", 16, 1, "bfloat16", activations=one) for one in (NVFP4_ACTIVATIONS, None)],
    "mxfp4": [WeightScheme("mxfp4", 32, 1, "bfloat16")],
    "uint4": [
        WeightScheme("uint4", 32, 1, "float16", has_offsets=True),
        WeightScheme("uint4", 256, 1, "float16", has_offsets=True, subgroup_size=32),
        WeightScheme("uint4", 256, 1, "float16", table=_WIDE_TABLE, subgroup_size=32),
        WeightScheme("uint4", None, 1, "float32", table=_NARROW_TABLE, subgroup_size=32, has_column_scales=True),
    ],
    "uint5": [
        WeightScheme("uint5", 32, 1, "float16"),
        WeightScheme("uint5", 256, 1, "float16", has_offsets=True, subgroup_size=32),
    ],
    "uint6": [
        WeightScheme("uint6", 256, 1, "float16", subgroup_size=16),
        WeightScheme("uint6", 64, 1, "bfloat16", has_column_scales=True),
    ],
}
_ROUND = (((128,), 256), ((256, 128, 128), 128), ((640, 640), 1152))  # the projections' widths, and their inputs
_ODD = (((37,), 72), ((48, 16, 16), 384))
_KINDS = (
    ("linear", False),
    ("linear", True),
    ("head", False),
    ("embedding", False),
    ("expert", True),
    ("expert", False),
)


def _weights(kernel: LinearKernel, name: str) -> Iterator[LinearWeight]:
    """Each generated weight of this scheme that the kernel could be offered."""
    for (role, has_bias), scheme, dtype, (widths, depth) in product(_KINDS, SCHEMES[name], DTYPES, _ROUND + _ODD):
        is_served = {"embedding": kernel.serves_embeddings, "expert": kernel.serves_experts}.get(role, True)
        is_alone = role in ("head", "embedding") or bool(scheme and scheme.act_order and role != "expert")
        fits = not scheme or not (scheme.activations and role == "embedding")
        if scheme:
            fits &= not depth % (scheme.subgroup_size or scheme.group_size or 1)
            is_served &= kernel.serves_uint or not scheme.is_uint
        if is_served and fits and not (is_alone and len(widths) > 1):
            names = tuple(f"{'{}' * (role == 'expert')}.{index}" for index in range(len(widths)))
            yield LinearWeight(
                names, widths, depth, getattr(torch, dtype), has_bias, role, scheme, 3 * (role == "expert")
            )


def _may_accept(kernel: LinearKernel, name: str) -> bool:
    try:
        return not all(map(kernel.declines, _weights(kernel, name)))
    except Exception:  # the check will meet it too, and report it
        return True


def switched_on(subject: Subject, kernel: LinearKernel) -> tuple[LinearKernel, list[str]]:
    """The kernel and its schemes. One that waits for a switch among the backends' settings is taken with that on."""
    twins = (one for one in subject.with_switches("fuseplane_linear_kernels") if one.name == kernel.name)
    found = ((one, [name for name in SCHEMES if _may_accept(one, name)]) for one in chain([kernel], twins))
    return next(((one, names) for one, names in found if names), (kernel, []))


def accepted_weights(subject: Subject, kernel: LinearKernel, names: list[str]) -> list[LinearWeight]:
    weights = [weight for name in names for weight in _weights(kernel, name)]
    return reached(subject, kernel, lambda _, one: ((weight, one.declines(weight)) for weight in weights))


def check_linear(subject: Subject, kernel: LinearKernel, names: list[str], invariance: bool = False) -> Details:
    accepted = accepted_weights(subject, kernel, names)
    if subject.is_emulated:
        accepted = [weight for weight in accepted if weight.in_features < 1024] or accepted
    count = subject.effort(2, 4, 16) if invariance else subject.effort(2, 3, 8)
    chosen = sorted(varied(accepted, _features, count), key=lambda weight: weight.num_bytes)
    ran, seed = 0, subject.settings.seed
    for weight in chosen:
        title, tried = f"the {weight.role} weight {describe_weight(weight)}", usual_steps(subject, weight is chosen[-1])
        if subject.is_emulated and not invariance and weight.role != "embedding":
            tried.append(steps.LONGER)  # above 32 rows a GEMM has other tiles
        subject.trying(title)
        parts = random_parts(weight, seed)
        with subject.runtime(batch_invariant=invariance) as runtime:
            ours = LinearRig(kernel, weight, parts, runtime, seed)
            if invariance:
                ran += run_trials(subject, title, same_in_any_step(ours.run), tried[2:])
                continue
            theirs = LinearRig(subject.references.linear(kernel), weight, parts, host_runtime(runtime), seed)
            trial = partial(_compare, ours, theirs, weight_step(weight, kernel))
            ran += run_trials(subject, title, trial, [(), *tried])
    return {"inputs": len(chosen), "steps": ran}


def _features(weight: LinearWeight) -> set[Any]:
    return {(name, getattr(weight, name)) for name in ("widths", "in_features", "dtype", "has_bias", "role", "scheme")}


def _compare(ours: "LinearRig", theirs: "LinearRig", step: float, spans: Spans) -> None:
    actual, expected = ([rows.values for rows in one.run(spans)] for one in (ours, theirs))
    assert_agree(actual, expected, step)


class LinearRig:
    """A packed weight, called as the graph would call it."""

    def __init__(
        self, kernel: LinearKernel, weight: LinearWeight, parts: list[LinearTensors], runtime: Runtime, seed: int
    ) -> None:
        self._kernel, self._weight, self._seed, self._device = kernel, weight, seed, runtime.device.torch_device
        self._input_scale = max(part.input_scale or 0 for part in parts)
        self.packed: PackedLinear = kernel.pack(weight, map(deepcopy, parts), runtime)  # it may keep or change them

    def run(self, spans: Spans) -> list[Rows]:
        tokens = steps.tokens_of(spans)
        return [Rows(call().to("cpu", copy=True), tokens) for call in self.calls(spans)]

    def calls(self, spans: Spans) -> list[Any]:
        weight, packed, tokens = self._weight, self.packed, steps.tokens_of(spans)
        largest = None if quantises_for_itself(weight) else 8
        x = steps.random_rows(self._seed, "x", tokens, weight.in_features, largest).to(weight.dtype)
        if weight.num_experts:
            tried = (0, weight.num_experts - 1) if tokens else ()
            return [partial(packed.expert, index, steps.guarded(x, self._device)) for index in tried]
        x = ops.pad(x, self._kernel.input_width(weight))
        out_dtype = weight.dtype if weight.role == "linear" else torch.float32
        if scheme := self._kernel.consumes(weight):
            scale = torch.tensor([self._input_scale * (1 + scheme.fnuz)]) if scheme.has_static_scale else None
            codes, scales = (one.to(self._device) for one in ops.quantize(x, scheme, scale))
            scale = scale if scale is None else scale.to(self._device)
            calls = [partial(packed.on_quantized, codes, scales, scale, out_dtype)]
        else:
            calls = [partial(packed, steps.guarded(x, self._device), out_dtype)]
        if weight.role == "embedding" and tokens:
            ids = torch.tensor([steps.token_id(token, weight.out_features) for token in tokens], dtype=torch.int32)
            calls.append(partial(packed.rows, ids.to(self._device)))
        return calls


def random_parts(weight: LinearWeight, seed: int) -> list[LinearTensors]:
    """Outputs are near 1, and each projection has scales of its own."""
    parts = [_random_part(weight, width, steps.generator(seed, name)) for name, width in weight.modules()]
    count = len(weight.names)
    return [replace(part, column_scales=parts[index - index % count].column_scales) for index, part in enumerate(parts)]


def _random_part(weight: LinearWeight, width: int, source: torch.Generator) -> LinearTensors:
    scheme, depth = weight.scheme, weight.in_features
    bias = torch.randn(width, generator=source).to(weight.dtype) if weight.has_bias else None
    if scheme is None:
        return LinearTensors((torch.randn(width, depth, generator=source) / depth**0.5).to(weight.dtype), bias)
    if scheme.is_uint:
        return replace(_random_uint(scheme, width, depth, source), bias=bias)
    codes = torch.randint(256, (width, depth * scheme.bits // 8), generator=source, dtype=torch.uint8)
    rows, groups = scheme.scale_rows or width, scheme.num_groups(depth)
    spread = 4 ** torch.rand(-(-width // rows), groups, generator=source).repeat_interleave(rows, 0)[:width] / 2
    unit = depth**-0.5 / {"int8": 80, "fp8": 100}.get(scheme.element, 4)
    found: dict[str, Any] = {"scales": (spread * unit).to(getattr(torch, scheme.scale_dtype)).float()}
    if scheme.element == "int8":
        codes = codes.view(torch.int8)
    elif scheme.element == "fp8":
        codes = codes.masked_fill(codes % 128 == 127, 128).view(torch.float8_e4m3fn)  # NaN becomes minus zero
    elif scheme.element == "nvfp4":
        found = {"scales": (spread * 40).to(torch.float8_e4m3fn), "global_scale": unit * float(spread[0, 0]) / 40}
    elif scheme.element == "mxfp4":
        found = {"scales": ((spread * unit).log2().round() + 127).byte()}
    if scheme.has_zeros:
        low, high = (0, 16) if scheme.bits == 4 else (-128, 128)
        found["zeros"] = torch.randint(low, high, (width, groups), generator=source, dtype=torch.int16)
    if scheme.act_order:
        found["order"] = torch.randperm(depth, generator=source).int()
    if (inputs := scheme.activations) and inputs.has_static_scale:
        room = code_range(inputs) * (448 if inputs.element == "nvfp4" else 1)
        found["input_scale"] = float(5 + 3 * torch.rand((), generator=source)) / room
    return LinearTensors(codes, bias, **found)


def _random_uint(scheme: WeightScheme, width: int, depth: int, source: torch.Generator) -> LinearTensors:
    def random_bytes(count: int) -> torch.Tensor:
        return torch.randint(256, (width, count), generator=source, dtype=torch.uint8)

    def factors(size: float) -> tuple[torch.Tensor, torch.Tensor | None]:
        subgroups = -(-depth // scheme.subgroup_size) if scheme.subgroup_size else 0
        each = torch.randn(width, scheme.num_groups(depth), generator=source) * size / (64 if subgroups else 1)
        small = random_bytes(subgroups).view(torch.int8) if subgroups else None
        return each.to(getattr(torch, scheme.scale_dtype)).float(), small

    scales, sub_scales = factors(depth**-0.5 * 2 / max(scheme.levels))
    offsets, sub_offsets = factors(depth**-0.5) if scheme.has_offsets else (None, None)
    return LinearTensors(
        random_bytes(depth // 2),
        scales=scales,
        high_bits=random_bytes(depth * (scheme.bits - 4) // 8) if scheme.bits > 4 else None,
        offsets=offsets,
        sub_scales=sub_scales,
        sub_offsets=sub_offsets,
        column_scales=4 ** torch.rand(depth, generator=source) / 2 if scheme.has_column_scales else None,
    )
