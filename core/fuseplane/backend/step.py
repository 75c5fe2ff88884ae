"""One step's inputs.

Each tensor is made once, on the device, at the size of the largest step, and is rewritten in place. The counts say
how much of it is in use. A captured step can therefore keep the addresses.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fuseplane.backend.specs import row_counts
from fuseplane.backend.states import States
from fuseplane.backend.transport import Transport

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Sampling:
    """How each row of logits becomes a token. `ops.sample` defines the arithmetic."""

    temperature: torch.Tensor  # [rows] float32; 0 is greedy
    top_k: torch.Tensor  # [rows] int32; 0 keeps all
    top_p: torch.Tensor  # [rows] float32
    min_p: torch.Tensor  # [rows] float32
    keys: torch.Tensor  # [rows] int64: all of the row's randomness
    # An edit is one token's logit bias and penalties.
    edit_starts: torch.Tensor  # [rows + 1] int32: row r owns edits edit_starts[r] to edit_starts[r + 1]
    edit_tokens: torch.Tensor  # [edits] int32, distinct within a row
    edit_values: torch.Tensor  # [edits, 3] float32: bias, repetition penalty, amount subtracted


@dataclass(frozen=True)
class TokenMasks:
    """The tokens that grammars allow."""

    indices: torch.Tensor  # [rows] int32: each row's mask, or -1 if it may have any token
    bits: torch.Tensor  # [masks, words] int32: token t is allowed if bit t % 32 of word t // 32 is set


@dataclass(frozen=True)
class Sequences:
    """Where each sequence's tokens lie in a step. Tokens past the last sequence's are padding."""

    query_starts: torch.Tensor  # [seqs + 1], as in `Step`
    seq_count: torch.Tensor  # [1]


@dataclass
class Step:
    """Integers are int32. A sequence's tokens are consecutive, and are the last of its context."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: block * block_size + offset
    query_starts: torch.Tensor  # [seqs + 1]: where each sequence's tokens begin
    context_lens: torch.Tensor  # [seqs], with this step's tokens
    block_tables: torch.Tensor  # [seqs, blocks]
    logit_rows: torch.Tensor  # [rows]: the tokens whose logits are wanted
    sampling: Sampling
    num_tokens: int = 0
    num_seqs: int = 0
    num_logit_rows: int = 0  # may be 0
    num_ranks: int = 1
    host: Step | None = None  # if these tensors are on a device: those in host memory that they were copied from
    masks: TokenMasks | None = None
    # The same step for each further cache group. Only `slots` and `block_tables` differ.
    other_groups: tuple[Step, ...] = ()
    seq_count: torch.Tensor | None = None  # [1]: `num_seqs`, for kernels in a graph. An engine's step always has it
    transport: Transport | None = None  # if these tensors are on a device: what writes them
    states: States | None = None  # if the model has recurrent layers
    sequences: Sequences | None = None  # an engine's step always has it
    token_type_ids: torch.Tensor | None = None  # [tokens], for an encoder: which text of a pair each belongs to
    # With enable_lora: the slot of each row's adapter, or -1.
    lora_slots: torch.Tensor | None = None  # [tokens]
    logit_lora_slots: torch.Tensor | None = None  # [rows]
    # Replicas that share experts must run the same token range and graph. So those are chosen by the most tokens in
    # any one's step, and by whether all of them only decode.
    num_replicas: int = 1
    most_tokens: int = 0
    all_decode: bool = True

    @property
    def on_host(self) -> Step:
        """The same tensors, which can be read without waiting for the device. The counts are this step's alone."""
        return self.host or self

    @property
    def counts(self) -> dict[str, int]:
        return row_counts(self.num_tokens, self.num_logit_rows, self.num_ranks, self.num_replicas, self.most_tokens)

    @property
    def capacity(self) -> dict[str, int]:
        return row_counts(len(self.token_ids), len(self.logit_rows), self.num_ranks, self.num_replicas)

    def padding(self, tokens: int, seqs: int, rows: int) -> list[tuple[torch.Tensor, int, int, int]]:
        """What pads it to so many tokens, sequences and rows of logits: each a tensor, a range of it, and a value."""
        own_tokens, own_seqs, own_rows, sampling = self.num_tokens, self.num_seqs, self.num_logit_rows, self.sampling
        fills = [(self.token_ids, own_tokens, tokens, 0), (self.positions, own_tokens, tokens, 0)]
        fills += [(one.slots, own_tokens, tokens, -1) for one in (self, *self.other_groups)]
        fills += [(self.context_lens, own_seqs, seqs, 0), (self.query_starts, own_seqs + 1, seqs + 1, own_tokens)]
        fills += [(self.logit_rows, own_rows, rows, 0), (sampling.temperature, own_rows, rows, 0)]
        fills += [(sampling.edit_starts, own_rows + 1, rows + 1, 0)]  # a row that ends before it starts has no edits
        return [fill for fill in fills if fill[1] < fill[2]]
