"""Linear kernels. Each owns the layout of the weights that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from fuseplane.backend.formats import Role
from fuseplane.backend.kernels import accept_all
from fuseplane.backend.parallel import Cut
from fuseplane.backend.platform import Runtime
from fuseplane.backend.quantization import LinearTensors, QuantScheme, WeightScheme

if TYPE_CHECKING:
    import torch

Saved: TypeAlias = "Sequence[torch.Tensor | float | None]"  # a packed weight's fields. Its tensors are in host memory


@dataclass(frozen=True)
class LinearWeight:
    """One or more of a checkpoint's projections of the same input, with their outputs side by side."""

    names: tuple[str, ...]  # of the checkpoint's modules; `{}` stands for an expert's number
    widths: tuple[int, ...]  # of their outputs
    in_features: int
    dtype: torch.dtype  # of the activations
    has_bias: bool = False
    role: Role = "linear"  # an embedding's rows are looked up by token id
    scheme: WeightScheme | None = None  # with act-order, only experts' projections are merged
    num_experts: int = 0  # if not 0, there is a weight like this for each
    cuts: tuple[Cut, ...] = ()  # for each name, if the sizes above are those of one rank's part
    activation: str | None = None  # on both weights of experts that are not SwiGLU: the op between them
    first_expert: int = 0  # with expert parallelism: the model's number of the first of these,
    total_experts: int = 0  # and how many the model has

    @property
    def out_features(self) -> int:
        return sum(self.widths)

    @property
    def num_bytes(self) -> int:
        scheme, depth, size = self.scheme, self.in_features, self.dtype.itemsize
        row = (scheme.row_bytes(depth) if scheme else depth * size) + self.has_bias * size
        column_scales = 4 * depth if scheme and scheme.has_column_scales else 0
        return max(self.num_experts, 1) * (self.out_features * row + column_scales)

    def modules(self) -> Iterator[tuple[str, int]]:
        """Each projection's name and width, expert by expert: the order in which a kernel is given them."""
        for expert in range(max(self.num_experts, 1)):
            for name, width in zip(self.names, self.widths, strict=True):
                yield name.replace("{}", str(self.first_expert + expert)), width


@dataclass(frozen=True)
class InputScale:
    """A weight's static activation scale, as one float32. Merged projections take the largest of theirs."""

    weight: LinearWeight
    factor: float = 1.0  # 2 for e4m3fnuz, whose range is half that for which checkpoints are calibrated
    num_bytes = 4


@dataclass(frozen=True)
class HeadWeight:
    """Part of a projection with the same rows for each head, dequantised, as [heads, outputs, inputs]."""

    weight: LinearWeight
    num_heads: int
    first_row: int  # within a head
    num_rows: int
    transposed: bool  # the projection's rows are the inputs

    @property
    def out_features(self) -> int:
        return self.num_heads * (self.weight.in_features if self.transposed else self.num_rows)

    @property
    def num_bytes(self) -> int:
        return self.num_heads * self.num_rows * self.weight.in_features * self.weight.dtype.itemsize


class PackedLinear(ABC):
    """A LinearWeight in a kernel's own layout. Sums are float32, and an input may have no rows."""

    def __init__(self, spec: LinearWeight) -> None:
        self.spec = spec

    @abstractmethod
    def __call__(self, x: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
        """`x @ weight.T + bias`."""

    def on_quantized(
        self, codes: torch.Tensor, scales: torch.Tensor, scale: torch.Tensor | None, out_dtype: torch.dtype
    ) -> torch.Tensor:
        """The same on the results of `ops.quantize`. Only a kernel that `consumes` a scheme is asked."""
        raise NotImplementedError(f"{type(self).__name__} must define `on_quantized`")

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]`. Only a kernel that sets `serves_embeddings` is asked."""
        raise NotImplementedError(f"{type(self).__name__} must define `rows`")

    def expert(self, index: int, x: torch.Tensor) -> torch.Tensor:
        """One expert's matmul, quantising `x` if the kernel does so. Only one that sets `serves_experts` is asked."""
        raise NotImplementedError(f"{type(self).__name__} must define `expert`")

    def saved(self) -> Saved:
        """What the weight cache keeps on disk, with no addresses in it. Only a kernel that has `restore` is asked."""
        raise NotImplementedError(f"{type(self).__name__} must define `saved`")


def weight_only(_: LinearWeight) -> None:
    """The default for `consumes`."""


def unpadded(weight: LinearWeight) -> int:
    """The default for `input_width`."""
    return weight.in_features


@dataclass(frozen=True)
class LinearKernel:
    name: str
    pack: Callable[[LinearWeight, Iterable[LinearTensors], Runtime], PackedLinear]  # reads a projection at a time
    declines: Callable[[LinearWeight], str | None] = accept_all
    priority: int = 0
    consumes: Callable[[LinearWeight], QuantScheme | None] = weight_only  # the graph quantises its input to this
    serves_embeddings: bool = False
    serves_experts: bool = False
    input_width: Callable[[LinearWeight], int] = unpadded  # the graph pads its input to this, before any quantising
    is_invariant: bool = False  # a token's results are the same bits, whatever else is in the step
    aligned_width: Callable[[LinearWeight], int] = unpadded  # it is padded to this too, where fuse_act_padding is on
    padded_bytes: Callable[[LinearWeight], int] = lambda _: 0  # what its layout takes beyond `num_bytes`
    packs_on_device: bool = False  # `pack` also takes tensors that are already on the device, as dummy weights then are
    restore: Callable[[LinearWeight, Saved, Runtime], PackedLinear] | None = None  # from `saved`, mapped from the disk
    serves_uint: bool = False  # only then is it offered weights of uint4, uint5 or uint6
    rounds_inputs: bool = False  # to 8 bits, beside FP4 weights too. Beside integer ones, any kernel may
    skips_absent_experts: bool = False  # it takes a rank's own experts, and its `experts` kernels ignore all others

    def refusal(self, weight: LinearWeight) -> str | None:
        """Why it cannot have this weight. `declines` is asked only about the kinds that it serves."""
        if weight.role == "embedding" and not self.serves_embeddings:
            return "it does not look up embeddings"
        if weight.num_experts and not self.serves_experts:
            return "it does not run experts"
        if weight.total_experts and not self.skips_absent_experts:
            return "it does not skip the experts of other ranks"
        if weight.scheme and weight.scheme.is_uint and not self.serves_uint:
            return f"it does not read {weight.scheme.element}"
        return self.declines(weight)
