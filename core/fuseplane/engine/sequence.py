"""A sequence, as the scheduler sees it: only integers."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b


def root_key(*parts: str | None) -> bytes:
    """Stands for all that a block's content depends on besides the tokens, such as the cache salt.

    It is personalised, so that no salt can be chosen to equal the key of someone else's block.
    """
    return blake2b(ascii([part or "" for part in parts]).encode(), digest_size=20, person=b"root_key").digest()


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one cache group. Those before the `first` have slid out of the window."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class StateTable:
    """A sequence's recurrent state. A position here is the number of tokens that a state has taken in."""

    slots: dict[int, int] = field(default_factory=dict)  # those that it holds, by position
    planned: set[int] = field(default_factory=set)  # the positions of its prompt's snapshots
    rolling: list[int] = field(default_factory=list)  # of those that it has taken while decoding, and still keeps
    prompt_length: int = 0  # its tokens when it last started


class Sequence:
    def __init__(
        self, token_ids: Iterable[int], arrival_time: float = 0.0, scores_prompt: bool = False, root_key: bytes = b""
    ) -> None:
        self.token_ids = array("i", token_ids)
        self.arrival_time = arrival_time
        self.priority = 0  # the lower, the more urgent. It is set before the sequence is queued
        self.scheduled_time = 0.0  # when it first ran
        self.root_key = root_key
        self.lora_slot = -1  # of its adapter, if it has one
        self.block_tables: list[BlockTable] = []  # one for each cache group, while it holds any block
        self.is_swapped = False  # its tables name blocks of the swap space
        self.state_table = StateTable()
        self.fork_position = 0  # if it is to be forked: the tokens that the forks will not compute again
        self.num_computed_tokens = 0  # whose keys and values are in the cache
        self.num_cached_tokens: int | None = None  # found in the prefix cache when it first ran
        self.num_published_blocks = 0  # offered to the prefix cache
        # For prompt_logprobs: the leading positions whose logits are wanted, and those already given.
        self.num_tokens_to_score = len(self.token_ids) - 1 if scores_prompt else 0
        self.num_scored_tokens = 0
        # At the end: draft tokens, or a placeholder for the token that a running step is sampling.
        self.num_unverified_tokens = 0
        self.num_edits = 0  # at most this many tokens have a logit bias or a penalty when it next samples
        self.lookahead = 0  # a draft head's part of a block also depends on this many tokens after the block
        self.is_isolated = False  # it neither reads nor adds to the prefix cache
        self._block_keys: list[bytes] = []

    @property
    def num_verified_tokens(self) -> int:
        return len(self.token_ids) - self.num_unverified_tokens

    @property
    def is_sampling(self) -> bool:
        """A batch that is still in flight will give its next token."""
        return self.num_computed_tokens == len(self.token_ids)

    @property
    def num_cacheable_tokens(self) -> int:
        """A block or a snapshot has a key only if it ends within these."""
        return len(self.token_ids) - self.num_unverified_tokens - self.lookahead

    def add_unverified(self, token_ids: list[int]) -> None:
        self.token_ids.extend(token_ids)
        self.num_unverified_tokens += len(token_ids)

    def take_unverified(self) -> list[int]:
        first = self.num_verified_tokens
        taken, self.num_unverified_tokens = self.token_ids[first:].tolist(), 0
        del self.token_ids[first:]
        return taken

    def block_key(self, index: int, block_size: int) -> bytes:
        """Names a full block's content, which depends on the root key and on every token up to its end."""
        keys = self._block_keys
        while len(keys) <= index:
            tokens = self.token_ids[len(keys) * block_size : (len(keys) + 1) * block_size + self.lookahead]
            keys.append(blake2b((keys[-1] if keys else self.root_key) + tokens.tobytes(), digest_size=20).digest())
        return keys[index]
