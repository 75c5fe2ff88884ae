"""Linear layers and embeddings on repacked weights (linear.cpp)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import (
    Device,
    LinearKernel,
    LinearTensors,
    LinearWeight,
    PackedLinear,
    QuantScheme,
    Runtime,
    Saved,
    Site,
    TensorSpec,
)
from fuseplane_cpu.instruction import NO_NORM, Instruction, matrix, norm
from fuseplane_cpu.native import native_kernel, row_count, unless_one_format
from fuseplane_cpu.probe import settings_of
from fuseplane_cpu.runtime import CpuRuntime
from fuseplane_cpu.weights import PANEL, RUN, pack, reach

NAMES = "cpu_linear", "cpu_linear_int", "cpu_linear_fixed", "cpu_linear_12_bits"
NAME, INTEGER_NAME, FIXED_NAME, TWELVE_BIT_NAME = NAMES
FIXED_POINT_ISAS = ("avx2", "avx_vnni", "avx512", "avx512_vnni")  # as HAS_FIXED_POINT in vector.h
# What can follow a matmul in its kernel. `Activation` in linear.cpp has none, then these, then the clamped gate.
ACTIVATIONS = {op.name: op for op in (ops.relu_squared, ops.silu_and_mul, ops.gelu_and_mul)}
Activation = str | ops.ClampedGate | None


class Panels(PackedLinear):
    """The only copy of a weight. `in_integers` rounds each run of 32 activations to int8 for the matmul."""

    def __init__(self, spec: LinearWeight, saved: Sequence[Any], runtime: Runtime) -> None:
        super().__init__(spec)
        self.runtime = cast(CpuRuntime, runtime)
        self.in_integers, self.order, self.fields = saved[0], saved[1], tuple(saved[2:])

    @classmethod
    def packed(
        cls,
        spec: LinearWeight,
        parts: Iterable[LinearTensors],
        runtime: Runtime,
        in_integers: bool = False,
        **layout: bool,
    ) -> "Panels":
        panels = cls(spec, (in_integers, None), runtime)
        panels.fields = pack(spec, panels._noting_order(parts), panels.runtime, **layout)
        return panels

    def saved(self) -> Saved:
        return self.in_integers, self.order, *self.fields

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self._product(x, out_dtype)

    def on_quantized(self, codes: Tensor, scales: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        return self._product(codes, out_dtype, x_scales=_row_scales(scales, scale))

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self.spec.in_features, dtype=self.spec.dtype)
        self.runtime.run(_embedding(row_count(len(ids)), out, ids.int().contiguous(), self))
        return out

    def expert(self, index: int, x: Tensor) -> Tensor:
        blocks = torch.tensor(
            [(index, row, min(RUN, len(x) - row)) for row in range(0, len(x), RUN)], dtype=torch.int32
        )
        return self._product(x, self.spec.dtype, grouping=(row_count(len(blocks)), blocks, None))

    def multiply(
        self,
        num_rows: Tensor,
        out: Tensor,
        x: Tensor,
        *,
        x_scales: tuple[Any, ...] = (None, 0),
        before: tuple[Any, ...] = NO_NORM,
        residual: Tensor | None = None,
        activation: Activation = None,
        grouping: tuple[Any, ...] = (None, None, None),
        num_heads: int = 0,
    ) -> Instruction:
        gemm = (matrix(x), matrix(out), self.fields, self.in_integers, out.dtype != self.spec.dtype, x_scales)
        layout = (grouping, self.order, num_heads, self.runtime.opens_pages)
        return Instruction("linear", num_rows, gemm, before, matrix(residual), _fields(activation), layout)

    def _product(self, x: Tensor, out_dtype: torch.dtype, **options: Any) -> Tensor:
        out = torch.empty(
            len(x), self.spec.out_features, dtype=out_dtype if out_dtype == self.spec.dtype else torch.float32
        )
        self.runtime.run(self.multiply(row_count(len(x)), out, x.contiguous(), **options))
        return out.to(out_dtype)

    def _noting_order(self, parts: Iterable[LinearTensors]) -> Iterator[LinearTensors]:
        """Act-order: the kernel gathers each projection's inputs as it prepares its operand."""
        for index, part in enumerate(parts):
            if part.order is not None:
                if self.order is None:
                    self.order = torch.empty(max(self.spec.num_experts, 1), self.spec.in_features, dtype=torch.int32)
                self.order[index] = part.order
            yield part


def _fields(activation: Activation) -> tuple[int, float, float]:
    if isinstance(activation, ops.ClampedGate):
        return len(ACTIVATIONS) + 1, float(activation.alpha), float(activation.limit)
    return [None, *ACTIVATIONS].index(activation), 0.0, 0.0


def _is_gated(activation: Activation) -> bool:
    return activation not in (None, "relu_squared")


def _fused_shape(x: TensorSpec, weight: LinearWeight, out_dtype: Any, activation: str | None, **_: Any) -> TensorSpec:
    width = weight.out_features // 2 if _is_gated(activation) else weight.out_features
    return TensorSpec(x.rows, (width,), out_dtype or weight.dtype)


@ops.op(shape=_fused_shape, fused=True)
def fused_linear(
    x: Tensor,
    weight: PackedLinear,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    round_first: bool = True,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """A linear layer with any of: RMSNorm before it, and one of `ACTIVATIONS` or a residual after it."""
    x = x if norm_weight is None else ops.rms_norm(x, norm_weight, eps, round_first)
    out: Tensor = ops.linear(x, weight, out_dtype)
    out = ACTIVATIONS[activation](out) if activation else out
    return out if residual is None else ops.add(residual, out)


def _linear(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    weight: Panels,
    out_dtype: torch.dtype | None,
    activation: str | None = None,
    residual: Tensor | None = None,
    **normalisation: Any,
) -> Instruction:
    return weight.multiply(num_rows, out, x, before=norm(**normalisation), residual=residual, activation=activation)


def _quantized_linear(
    num_rows: Tensor, out: Tensor, codes: Tensor, scales: Tensor, weight: Panels, scale: Tensor | None, **_: Any
) -> Instruction:
    return weight.multiply(num_rows, out, codes, x_scales=_row_scales(scales, scale))


def _row_scales(scales: Tensor, static: Tensor | None) -> tuple[Any, ...]:
    return matrix(scales) if static is None else (static, 0)


def _embedding(num_rows: Tensor, out: Tensor, ids: Tensor, weight: Panels, first_id: int | None = None) -> Instruction:
    return Instruction("embedding", num_rows, ids, matrix(out), weight.fields, first_id)


def unless_ours(site: Site) -> str | None:
    return None if site.linear_kernel in NAMES else f"the weight is packed for {site.linear_kernel or 'another'}"


def unless_gate_fits(weight: LinearWeight, activation: Activation) -> str | None:
    is_ragged = _is_gated(activation) and weight.out_features % (2 * PANEL)
    return f"the gate's width is not a multiple of {PANEL}" if is_ragged else None


def _declines_site(site: Site) -> str | None:
    args, weight = site.args, site.args["weight"]
    norm_weight = args.get("norm_weight")
    if args["out_dtype"] not in (None, weight.dtype, torch.float32):
        return f"it does not write {args['out_dtype']}"
    if norm_weight is not None and norm_weight.shape != (weight.in_features,):
        return "the norm does not span the whole row"
    if reason := unless_gate_fits(weight, args.get("activation")):
        return reason
    return unless_ours(site) or unless_one_format(args.get("x"), weight, args.get("residual"))


def _declines_weight(weight: LinearWeight, group_multiple: int = 8) -> str | None:
    if scheme := weight.scheme:
        size = scheme.subgroup_size or scheme.group_size
        if size and size < weight.in_features and size % group_multiple:
            return f"its groups must be a multiple of {group_multiple}"
        if scheme.act_order and (len(weight.names) > 1 or weight.role == "embedding"):
            return "it reorders the inputs of one projection only"
    return unless_one_format(weight)


def _int8_activations(weight: LinearWeight) -> QuantScheme | None:
    wanted = weight.scheme.activations if weight.scheme and not weight.scheme.act_order else None
    return wanted if wanted and wanted.variant in ("int8_static", "int8_token") else None


def _declines_integers(device: Device, weight: LinearWeight) -> str | None:
    if (scheme := weight.scheme) is None or scheme.element == "fp8":
        return "the weights are not integers"
    if device.architecture == "portable":
        return "the portable kernels have no int8 matmul"
    if weight.dtype == torch.float32 and not _int8_activations(weight):
        return "float32 activations are not rounded to int8 unless the checkpoint asks for it"
    # The tiles that scale each half of a run by itself.
    has_halves = scheme.element in ("uint6", "nvfp4") or (scheme.table and reach(scheme) <= 32)
    is_halved = has_halves and not scheme.has_offsets and (scheme.subgroup_size or scheme.group_size) == RUN // 2
    if scheme.subgroup_size and (scheme.group_size or 0) % RUN:
        return f"its groups must be a multiple of {RUN}"
    return _declines_weight(weight, RUN // 2 if is_halved else RUN)


def _declines_fixed_point(device: Device, weight: LinearWeight) -> str | None:
    if device.architecture not in FIXED_POINT_ISAS:
        return f"the {device.architecture} kernels have no fixed-point matmul"
    if not settings_of(device).fixed_point:
        return "additional_config.cpu.fixed_point is off"
    if weight.scheme or weight.dtype != torch.bfloat16:
        return "the weights are not bfloat16"
    return None if weight.role in ("linear", "expert") else "its results are kept in float32"


def _declines_twelve_bits(device: Device, weight: LinearWeight) -> str | None:
    if not settings_of(device).twelve_bits:
        return "additional_config.cpu.twelve_bits is off"
    if weight.scheme or weight.dtype != torch.bfloat16:
        return "the weights are not bfloat16"
    fits = weight.in_features % RUN == 0 and weight.in_features < 1 << 19  # an exception's place has 24 bits
    return None if fits else f"its inputs must be a multiple of {RUN}, and fewer than 2^19"


def linear_kernels(device: Device) -> list[LinearKernel]:
    def kernel(name: str, declines: Callable[[LinearWeight], str | None], **packing: Any) -> LinearKernel:
        return LinearKernel(
            name,
            partial(Panels.packed, **packing),
            declines,
            serves_embeddings=True,
            serves_experts=True,
            serves_uint=True,
            skips_absent_experts=True,
            is_invariant=True,
            restore=Panels,
        )

    integers = kernel(INTEGER_NAME, partial(_declines_integers, device), in_integers=True)
    fixed = kernel(FIXED_NAME, partial(_declines_fixed_point, device), in_fixed_point=True)
    return [
        replace(integers, priority=1, consumes=_int8_activations, rounds_inputs=True),
        replace(fixed, priority=1, serves_embeddings=False, restore=None),  # its panels hold addresses
        replace(kernel(TWELVE_BIT_NAME, partial(_declines_twelve_bits, device), in_twelve_bits=True), priority=1),
        kernel(NAME, _declines_weight),
    ]


KERNELS = (
    native_kernel(NAME, ops.linear, _linear, _declines_site),
    native_kernel(INTEGER_NAME, ops.quantized_linear, _quantized_linear, _declines_site),
    native_kernel(NAME, ops.embedding, _embedding, unless_ours),
    native_kernel("cpu_fused_linear", fused_linear, _linear, _declines_site),
)
