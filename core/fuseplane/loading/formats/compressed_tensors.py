"""`compressed-tensors`, which llm-compressor writes: groups of modules, each with its own scheme."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, Projection, TensorStore, WeightScheme
from fuseplane.errors import CheckpointError
from fuseplane.loading.formats import tensors
from fuseplane.loading.formats.base import ConfiguredFormat, fitted
from fuseplane.loading.formats.compressed_tensors_config import CompressedTensorsConfig
from fuseplane.loading.formats.names import ModuleList, compile_pattern, unmerged


@dataclass(frozen=True)
class _Group:
    name: str
    scheme: WeightScheme | None
    is_packed: bool


class CompressedTensorsFormat(ConfiguredFormat):
    names = ("compressed-tensors", "compressed_tensors")
    config_type = CompressedTensorsConfig

    def __init__(self, values: Mapping[str, Any]) -> None:
        config = CompressedTensorsConfig.model_validate(values)
        targets: dict[str, _Group] = {}
        for name, group in config.config_groups.items():
            if group.weights or group.input_activations:
                scheme = group.scheme()
                found = _Group(name, scheme, scheme is not None and group.is_packed(config.format))
                targets |= dict.fromkeys(group.targets, found)
        self._named = {part: targets[name] for name in targets if not name.startswith("re:") for part in unmerged(name)}
        self._patterns = [(compile_pattern(key[3:]), targets[key]) for key in sorted(targets) if key.startswith("re:")]
        patterns = [entry[3:] for entry in config.ignore if entry.startswith("re:")]
        self._ignored = ModuleList([entry for entry in config.ignore if not entry.startswith("re:")], patterns)
        self._ignored_classes = {"Linear", "Embedding"} & set(config.ignore)

    def scheme(self, projection: Projection) -> WeightScheme | None:
        if (group := self._group(projection)) is None:
            return None
        if (scheme := group.scheme) is None:
            raise CheckpointError(
                f"{group.name} quantises the input of {projection.name} but not its weight, which is not supported; "
                "choose a checkpoint that quantises both"
            )
        if projection.role == "embedding":
            scheme = replace(scheme, activations=None)
        # Only a block may hang over the edge.
        return fitted(scheme, projection, 8 // scheme.bits) if scheme.scale_rows in (1, None) else scheme

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        name, width, in_features = projection.name, projection.width, projection.in_features
        if tensors.has_input_scale(scheme):
            kind = "input_global_scale" if scheme.element == "nvfp4" else "input_scale"
            store.check(f"{name}.{kind}", *tensors.SCALAR_SHAPES)
        tensors.check_order(store, f"{name}.weight_g_idx", projection, scheme)
        if scheme.element == "nvfp4":
            return tensors.check_nvfp4(store, projection, "weight_packed", "weight_global_scale")
        if self._is_packed(projection):
            store.check(f"{name}.weight_packed", (width, -(-in_features * scheme.bits // 32)), dtypes=("I32",))
        else:
            store.check(
                f"{name}.weight", (width, in_features), dtypes=("I8" if scheme.element == "int8" else "F8_E4M3",)
            )
        shapes = tensors.scale_shapes(projection, scheme)
        store.check(f"{name}.weight_scale", *shapes)
        if scheme.has_zeros:
            zeros = store.describe(f"{name}.weight_zero_point")
            if zeros and zeros[1] != "I8" and scheme.scale_rows == 1:
                shape = -(-width * scheme.bits // 32), scheme.num_groups(in_features)
                store.check(f"{name}.weight_zero_point", shape, dtypes=("I32",))
            else:
                store.check(f"{name}.weight_zero_point", *shapes, dtypes=("I8",))

    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors:
        name, is_static = projection.name, tensors.has_input_scale(scheme)
        # Early versions stored the zeros of a symmetric scheme too.
        for unused in (f"{name}.input_zero_point", *([] if scheme.has_zeros else [f"{name}.weight_zero_point"])):
            if unused in store and store.read(unused).float().any():
                raise tensors.damaged(store, unused, "is not 0, though the scheme is symmetric")
        if scheme.element == "nvfp4":
            # These two divide to dequantise.
            global_scale = 1 / tensors.read_scalar(store, f"{name}.weight_global_scale")
            input_scale = 1 / tensors.read_scalar(store, f"{name}.input_global_scale") if is_static else None
            return tensors.read_nvfp4(store, projection, "weight_packed", global_scale, input_scale)
        order = tensors.read_order(store, f"{name}.weight_g_idx", projection, scheme)
        if self._is_packed(projection):
            weight = tensors.from_words(store.read(f"{name}.weight_packed"), scheme.bits, projection.in_features, order)
        else:
            weight = store.read(f"{name}.weight")
            weight = weight if order is None else weight[:, order]
        return LinearTensors(
            weight,
            scales=tensors.per_row(tensors.read_finite(store, f"{name}.weight_scale").float(), projection, scheme),
            zeros=_zeros(store.read(f"{name}.weight_zero_point"), projection, scheme) if scheme.has_zeros else None,
            order=order,
            input_scale=tensors.read_scalar(store, f"{name}.input_scale") if is_static else None,
        )

    def _group(self, projection: Projection) -> _Group | None:
        """A module's own name comes first, then patterns in alphabetical order, then its class."""
        name, kind = projection.name, "Embedding" if projection.role == "embedding" else "Linear"
        if name in self._ignored or kind in self._ignored_classes:
            return None
        matches = (group for pattern, group in self._patterns if pattern.match(name))
        return self._named.get(name) or next(matches, None) or self._named.get(kind)

    def _is_packed(self, projection: Projection) -> bool:
        group = self._group(projection)
        return group is not None and group.is_packed


def _zeros(stored: Tensor, projection: Projection, scheme: WeightScheme) -> Tensor:
    """Unsigned and packed along the outputs, or else signed and not packed."""
    if stored.dtype == torch.int32:
        return tensors.from_unsigned(tensors.unpack_words(stored.T, scheme.bits).T[: projection.width], scheme.bits)
    return tensors.per_row(stored.to(torch.int16), projection, scheme) + (8 if scheme.bits == 4 else 0)
