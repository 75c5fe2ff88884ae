"""Quantising a 16-bit checkpoint while it loads: which scheme each projection gets, and its column scales."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from fuseplane.backend import (
    CheckpointFormat,
    LinearTensors,
    Projection,
    Quantizer,
    QuantScheme,
    TensorStore,
    WeightScheme,
)
from fuseplane.errors import SettingsError
from fuseplane.loading.rounding import peak_levels
from fuseplane.loading.rounding import quantize_weight as quantize_weight

_INT8 = WeightScheme("int8", 32, scale_dtype="bfloat16")
_INT4 = WeightScheme("int4", 32, scale_dtype="bfloat16", has_zeros=True)
_FP8 = WeightScheme("fp8", activations=QuantScheme("fp8", "token"))
# Closer together near 0, where most weights are. Within 6 bits, so that a kernel can add their products in 16.
_TABLE = (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27)
_UINT4 = WeightScheme("uint4", scale_dtype="bfloat16", table=_TABLE, subgroup_size=32, has_column_scales=True)
_UINT5 = replace(_UINT4, element="uint5", table=None)
_UINT6 = replace(_UINT5, element="uint6", has_column_scales=False)

MIXED = "int4_mixed"  # what int4 means on a platform that has a quantizer
# The scheme of the layers, and that of the embedding and the output layer, where an error costs the most.
ONLINE_SCHEMES: dict[str, tuple[WeightScheme, WeightScheme | None]] = {
    "int8": (_INT8, _INT8),
    "int4": (_INT4, _INT8),
    "fp8": (_FP8, None),
    "w4a16": (_INT4, _INT8),
    MIXED: (_UINT5, _UINT6),
}

_MLP_INPUT = re.compile(r"\.((gate|up|gate_up)_proj|w[13]|fc1|c_fc|dense_h_to_4h)$")
_NARROWEST_6_BIT_HEAD = 1024  # a narrower one has fewer weights over which a logit's errors average out
_SAMPLED_ROWS = 1024


class OnlineFormat(CheckpointFormat):
    def __init__(self, name: str, quantizer: Quantizer | None = None, num_layers: int = 0) -> None:
        self.names = (MIXED if quantizer and name == "int4" else name,)
        self.layer_scheme, self.head_scheme = ONLINE_SCHEMES[self.names[0]]
        self._quantizer = quantizer
        self._last_layer = f".layers.{num_layers - 1}."
        self._guide: tuple[str, Tensor, Tensor] | None = None  # its name, weight and column scales, until its turn

    def scheme(self, projection: Projection) -> WeightScheme | None:
        name, width = projection.name, projection.in_features
        scheme = self.head_scheme if projection.role in ("embedding", "head") else self.layer_scheme
        if scheme and width % (size := scheme.subgroup_size or scheme.group_size or 1):
            raise SettingsError(
                f"quantization={self.names[0]} needs groups of {size}, which do not divide the "
                f"{width} inputs of {name}; choose fp8, or none"
            )
        # Weight for weight, an MLP's first projections add the least error to the output, except in the last layer.
        if scheme == _UINT5 and _MLP_INPUT.search(name) and self._last_layer not in name:
            return _UINT4
        return _INT8 if scheme == _UINT6 and width < _NARROWEST_6_BIT_HEAD else scheme

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        store.check(f"{projection.name}.weight", (projection.width, projection.in_features))

    def read(
        self, store: TensorStore, projection: Projection, scheme: WeightScheme, guide: str | None = None
    ) -> LinearTensors:
        """Projections that run as one share their column scales, which come from the one that `guide` names."""
        if not scheme.has_column_scales:
            return self.round(store.read(f"{projection.name}.weight"), scheme, None)
        guide = guide or projection.name
        if self._guide is None or self._guide[0] != guide:
            dense = store.read(f"{guide}.weight")
            self._guide = guide, dense, _column_scales(dense)
        _, dense, column_scales = self._guide
        if projection.name == guide:
            self._guide = None
        else:
            dense = store.read(f"{projection.name}.weight")
        return self.round(dense, scheme, column_scales)

    def round(self, dense: Tensor, scheme: WeightScheme, column_scales: Tensor | None) -> LinearTensors:
        if self._quantizer and scheme.is_uint:
            return self._quantizer.round(dense, scheme, column_scales, peak_levels(scheme))
        return quantize_weight(dense, scheme, column_scales)

    def allows_unchecked(self, kind: str) -> bool:
        return False


def column_energies(dense: Tensor) -> Tensor:
    """Each input's mean square weight over that of the median input, in a sample of rows that all count alike."""
    sums = torch.zeros(dense.shape[1], dtype=torch.float32)
    for rows in dense[:: -(-len(dense) // _SAMPLED_ROWS)].split(32):
        squares = rows.float().square()
        sums.addmv_(squares.T, squares.sum(1).clamp_(min=1e-30).reciprocal_())
    return (sums / sums.median()).nan_to_num_(1, 1)


def _column_scales(dense: Tensor) -> Tensor:
    """Training gives small weights to an input whose values are large, and errors there cost the most.

    That shows best in the projections that carry values, not scores or gates, and they come last among their kind.
    """
    return column_energies(dense).clamp_(0.25, 2**0.5)
