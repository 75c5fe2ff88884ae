"""Attention backends. Each owns the layout of the paged KV cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fuseplane.backend.kernels import accept_all
from fuseplane.backend.platform import Runtime
from fuseplane.backend.states import StateLayer
from fuseplane.backend.step import Step

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class AttentionLayer:
    """Causal attention. Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""

    index: int  # in CacheSpec.layers
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    latent_size: int | None = None  # MLA: no values are stored, for they are this many of the key's first numbers
    module: str = ""  # its name in the checkpoint
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    expanded_size: int | None = None  # MLA: the numbers that a latent expands to for one head, its key's and value's
    top_k: int | None = None  # sparse attention: how many positions each token picks, or attends to
    is_indexer: bool = False  # it picks them. It caches one key, so its `latent_size` is its `head_size`

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def cached_width(self) -> int:
        """How many numbers the cache holds for one token."""
        return self.num_kv_heads * self.head_size * (1 if self.latent_size else 2)


@dataclass(frozen=True)
class CacheSpec:
    layers: tuple[AttentionLayer, ...]  # an encoder has none, and no attention backend is asked to serve it
    dtype: torch.dtype
    block_size: int
    max_tokens: int  # in a step
    max_seqs: int
    max_context: int
    fp8: bool = False  # keys and values are stored as FP8, divided by `KVCache.scales`
    state_layers: tuple[StateLayer, ...] = ()  # the model's recurrent state, which is in `Step.states`

    @property
    def bytes_per_state(self) -> int:
        return max((layer.end for layer in self.state_layers), default=0)

    @property
    def window(self) -> int | None:
        """How far back any of these layers looks. None if one of them sees the whole context."""
        widest = max((layer.window or self.max_context for layer in self.layers), default=self.max_context)
        return widest if widest < self.max_context else None

    @property
    def is_sparse(self) -> bool:
        return any(layer.top_k for layer in self.layers)


class KVCache(ABC):
    """The blocks of one cache group's layers. Making one allocates nothing.

    Define `attach` to lay pages out in the engine's pool. A cache that keeps its blocks in memory of its own, such as
    another library's arrays, defines `allocate`, `copy_blocks`, `swap_out` and `swap_in` instead.

    A slot that no running sequence has written may hold anything, NaN included. Blocks that have slid out of the
    window are freed, and their entries in the block table then name a later, full block of the same sequence.

    A captured step may be padded. Its extra tokens have slot -1 and belong to no sequence, and their results may be
    anything. A captured graph keeps the addresses and Python values that it saw, so `write`, and `attend` in the steps
    that `capture_support` names, read only tensors that stay in place: the step's, and those that `plan` rewrites.
    """

    capture_support: Literal["never", "decode", "always"] = "never"  # in decode, each sequence has one token
    plans_on_host = False  # `plan` reads only `step.on_host`, so the step's own tensors may be written by its graph

    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.scales = [(1.0, 1.0)] * len(spec.layers)  # of each layer's keys and values; final before `allocate`

    @property
    @abstractmethod
    def bytes_per_block(self) -> int: ...

    @property
    def workspace_bytes(self) -> int:
        """The most that attention needs in one step, besides its inputs and outputs."""
        return 0

    def attach(self, blocks: torch.Tensor) -> None:
        """Take these as the blocks: [num_blocks, bytes_per_block] of uint8, whose rows may be strided."""
        raise NotImplementedError(f"{type(self).__name__} must define `attach` or `allocate`")

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        self.pool = self.runtime.reserve((num_blocks, self.bytes_per_block))
        self.swap_space = self.runtime.reserve((num_swap_blocks, self.bytes_per_block), on_host=True)
        self.attach(self.pool)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) in order."""
        _copy(self.pool, self.pool, pairs)

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (block, swap block)."""
        _copy(self.pool, self.swap_space, pairs)

    def swap_in(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (swap block, block)."""
        _copy(self.swap_space, self.pool, pairs)

    @abstractmethod
    def plan(self, step: Step) -> None:
        """Called once before each step, outside any capture. `write` and `attend` then act on that step."""

    @abstractmethod
    def write(self, layer: AttentionLayer, key: torch.Tensor, value: torch.Tensor | None) -> None:
        """Store [tokens, num_kv_heads * head_size] at the step's slots."""

    @abstractmethod
    def attend(self, layer: AttentionLayer, query: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
        """[tokens, num_heads * value_size]. A head's sink is one more logit, with no value."""

    def top_k(self, layer: AttentionLayer, query: torch.Tensor, head_weights: torch.Tensor) -> torch.Tensor:
        """An indexer's choice: [tokens, top_k] of int32 positions, ascending, and then -1 if a token sees fewer.

        A position's score is the float32 sum, over the heads, of the head's weight times `relu(query . key)`. NaN
        counts as infinity. Of equal scores, the earliest position is taken first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `top_k`, for its backend `serves_sparse`")

    def attend_sparse(self, layer: AttentionLayer, query: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """As `attend`, over only the positions that `top_k` gave. `attend` itself reads them all, on any layer."""
        raise NotImplementedError(f"{type(self).__name__} must define `attend_sparse`, for its backend `serves_sparse`")


def _copy(sources: torch.Tensor, targets: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> None:
    """The host never reads the swap space, so the order of the device's own work is enough."""
    for source, target in pairs:
        targets[target].copy_(sources[source], non_blocking=True)


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    load: Callable[[CacheSpec, Runtime], KVCache]
    declines: Callable[[CacheSpec], str | None] = accept_all
    priority: int = 0
    writes: tuple[str, ...] = ()  # the variants, such as fp8_static, that a kernel on its cache can write as output
    is_invariant: bool = False  # a token's results are the same bits, whatever else is in the step
    declines_writing: Callable[[CacheSpec], str | None] = accept_all  # why it cannot write those from this cache
    shares_pool: bool = False  # its cache defines `attach`. If not, all of a model's layers are one cache group
    expands_latents: bool = False  # MLA's plans on its cache have `expanded_attention`, and not `latent_attention`
    serves_sparse: bool = False  # its cache defines `top_k` and `attend_sparse`. If not, it gets no layer with `top_k`
    block_sizes: tuple[int, ...] = (8, 16, 32, 64)  # those that it takes, of the powers of two from 8 to 1,024
