"""What an engine sends to its workers for a step, and what comes back. It needs no torch."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

# Prompt positions whose logits one step may compute. A row of logits is as wide as the vocabulary, so without this
# bound a long prompt with prompt_logprobs would need gigabytes.
MAX_SCORED_TOKENS = 128
MAX_EDITS = 1 << 20  # tokens with a logit bias or a penalty, over all of a step's rows
NO_TOKEN = -1  # in place of a token whose logit is NaN or infinite


@dataclass
class Transfers:
    """(source, target) pairs of blocks, to carry out in the order of these fields before the step runs."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    swap_in: list[tuple[int, int]] = field(default_factory=list)


class TableChange(NamedTuple):
    """Entries of one row of a cache group's block table, from the `start`-th."""

    group: int
    row: int
    start: int
    blocks: "array[int]"
    # The entries before these name freed blocks. A kernel may read and mask those, so they get the first of these.
    has_slid: bool = False


class StepData(NamedTuple):
    """A batch as plain numbers. Its rows of logits are the sampled ones, in the batch's order, then the scored ones.

    A token id of -1 - r stands for the token that the step before samples in its row r.
    """

    columns: dict[str, Any]  # the leading values of the step's tensors, by name; cache group g's slots are "slots g"
    table_changes: list[TableChange]
    transfers: Transfers
    num_sampled: int
    head: "StepData | None" = None  # a draft head's step, which follows this one
    loras: tuple[tuple[int, bytes], ...] = ()  # slots, and the adapters that they hold from this step on
    lockstep: tuple[int, bool] = 0, True  # `Step.most_tokens` and `Step.all_decode`


# Whose logprobs are wanted beside a row's own token: so many of the likeliest, or those with these ids.
OtherTokens: TypeAlias = int | list[int]
Item = TypeVar("Item")
# What a device gives. An iterator waits for it, and must be read, once, before the step after the next is started.
Results: TypeAlias = list[Item] | Iterator[Item]
