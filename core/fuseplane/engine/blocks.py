"""Sequences' block tables: growing, sharing, copying on write, swapping, and the prefix cache."""

from array import array
from dataclasses import dataclass, field

from fuseplane.engine.block_pool import BlockPool
from fuseplane.engine.sequence import Sequence


@dataclass
class Transfers:
    """(source, target) pairs, to carry out in the order of these fields before the step runs."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    swap_in: list[tuple[int, int]] = field(default_factory=list)


class BlockManager:
    def __init__(self, block_size: int, num_blocks: int, num_swap_blocks: int, prefix_caching: bool) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self.swap_pool = BlockPool(num_swap_blocks)
        self.prefix_caching = prefix_caching
        self._transfers = Transfers()

    def take_transfers(self) -> Transfers:
        transfers, self._transfers = self._transfers, Transfers()
        return transfers

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks that a sequence which holds nothing could start from."""
        found: list[int] = []
        if self.prefix_caching and not sequence.num_computed_tokens and not sequence.is_isolated:
            # A position whose logits are wanted must be computed, and the last one always is.
            is_scoring = sequence.num_scored_tokens < sequence.num_tokens_to_score
            reusable = len(sequence.token_ids) - max(sequence.num_unsure_tokens, 1)
            usable = sequence.num_scored_tokens if is_scoring else reusable
            for index in range(usable // self.block_size):
                if (block := self.pool.find(sequence.block_key(index, self.block_size))) is None:
                    break
                found.append(block)
        return found

    def can_resume(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Whether there is room for all of the sequence's tokens so far."""
        already_held = sum(self.pool.references[block] > 0 for block in prefix)
        return self._num_missing(sequence, len(sequence.token_ids)) - already_held <= self.pool.num_free

    def resume(self, sequence: Sequence, prefix: list[int]) -> None:
        """Give a waiting sequence its cached prefix, or its swapped blocks."""
        if sequence.swap_table:
            sequence.block_table = array("i", (self.pool.allocate() for _ in sequence.swap_table))
            self._transfers.swap_in += zip(sequence.swap_table, sequence.block_table, strict=True)
            self.swap_pool.release(sequence.swap_table)
            sequence.swap_table = []
        elif prefix:
            self._adopt(sequence, array("i", prefix), len(prefix) * self.block_size)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share the parent's blocks with a child whose tokens begin with those that the parent has computed."""
        num_tokens = min(parent.num_computed_tokens, len(child.token_ids) - 1)
        self._adopt(child, parent.block_table[: self._blocks_for(num_tokens)], num_tokens)

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Make room to compute the tokens up to `end` in this step. Changes nothing if there is none."""
        table, pool = sequence.block_table, self.pool
        if missing := self._num_missing(sequence, end):
            if missing > pool.num_free:
                return False
            if self._must_copy(sequence):
                shared, table[-1] = table[-1], pool.allocate()
                pool.release([shared])
                self._transfers.copies.append((shared, table[-1]))
            table.extend(pool.allocate() for _ in range(self._blocks_for(end) - len(table)))
        if self.prefix_caching and not sequence.is_isolated:
            # Each layer writes all of a step's tokens before it reads any. A block can therefore be published as
            # soon as it is scheduled, and requests that arrive together compute their common prefix once.
            sure = min(end, len(sequence.token_ids) - sequence.num_unsure_tokens)
            for index in range(sequence.num_published_blocks, sure // self.block_size):
                pool.publish(table[index], sequence.block_key(index, self.block_size))
                sequence.num_published_blocks = index + 1
        return True

    def retract(self, sequence: Sequence, num_tokens: int) -> None:
        """Forget what was computed past this many tokens, from guesses that were wrong."""
        if num_tokens < sequence.num_computed_tokens:
            kept = self._blocks_for(num_tokens)
            self.pool.release(sequence.block_table[kept:])
            del sequence.block_table[kept:]
            sequence.num_computed_tokens = num_tokens

    def unpublish(self, sequence: Sequence) -> None:
        """Take every block of the sequence's tokens out of the prefix cache, whoever computed it."""
        if self.prefix_caching:
            for index in range((len(sequence.token_ids) - sequence.num_unsure_tokens) // self.block_size):
                self.pool.unpublish(sequence.block_key(index, self.block_size))

    def evict(self, sequence: Sequence) -> bool:
        """Take a sequence's blocks, by way of the swap space if they fit there. Returns whether they did."""
        table, num_computed = sequence.block_table, sequence.num_computed_tokens
        fits = 0 < len(table) <= self.swap_pool.num_free
        self.free(sequence)
        if fits:
            sequence.swap_table = [self.swap_pool.allocate() for _ in table]
            sequence.num_computed_tokens = num_computed
            self._transfers.swap_out += zip(table, sequence.swap_table, strict=True)
        return fits

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        self.swap_pool.release(sequence.swap_table)
        sequence.block_table, sequence.swap_table = array("i"), []
        sequence.num_computed_tokens = sequence.num_published_blocks = 0

    def _adopt(self, sequence: Sequence, blocks: "array[int]", num_tokens: int) -> None:
        for block in blocks:
            self.pool.share(block)
        sequence.block_table = blocks
        sequence.num_computed_tokens = num_tokens if blocks else 0
        sequence.num_published_blocks = sequence.num_computed_tokens // self.block_size

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _num_missing(self, sequence: Sequence, end: int) -> int:
        return self._blocks_for(end) - len(sequence.block_table) + self._must_copy(sequence)

    def _must_copy(self, sequence: Sequence) -> bool:
        """Whether the next token would land in a block that another sequence holds, or may find in the prefix cache."""
        table = sequence.block_table
        if sequence.num_published_blocks == len(table):  # it is full, or this step fills it for all who hold it
            return False
        return sequence.num_computed_tokens < len(table) * self.block_size and not self.pool.is_writable(table[-1])
