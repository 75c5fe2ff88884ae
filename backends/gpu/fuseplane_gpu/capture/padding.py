"""The sizes that are captured, and what a step holds past its own tokens."""

from dataclasses import dataclass
from itertools import accumulate

from fuseplane.backend import CacheSpec, CUDAGraphMode, Program, Step, Write


@dataclass(frozen=True)
class Padding:
    """How a step will run."""

    num_tokens: int  # the rows of its activations; those past the step's own count are padding
    captures_attention: bool = False  # `attend` runs inside a graph, so what it is passed is frozen for this size
    is_decode: bool = False  # that graph serves only steps with one token for each sequence


def token_range(program: Program, cache: CacheSpec) -> range:
    """The counts of tokens that the program's steps can have."""
    first, last = program.tokens or (1, cache.max_tokens)
    return range(first, min(last, len(program.step.context_lens) * cache.max_context) + 1)


def warm_up_sizes(counts: range, cache: CacheSpec) -> list[int]:
    """The largest first. Kernels choose their tiles by size, so each side of every likely threshold is here."""
    edges = (*(1 << bit for bit in range(counts.stop.bit_length())), cache.max_seqs, counts.start, counts.stop - 2)
    return sorted({size for edge in edges for size in (edge, edge + 1) if size in counts}, reverse=True)


def captured_paddings(program: Program, counts: range, limit: int, support: str) -> list[Padding]:
    """One for each graph, the largest first, so that the others fit into the memory that it has freed."""
    mode, max_seqs = program.capture_mode, len(program.step.context_lens)
    found = []
    if support != "never" and mode != CUDAGraphMode.PIECEWISE:
        found += [Padding(size, True, True) for size in _sizes(counts, min(limit, max_seqs))]
    if mode != CUDAGraphMode.FULL_DECODE_ONLY:
        is_cut = any(call.is_split and attends(call.site.op) for call in program.calls)
        is_whole = support == "always" and (mode != CUDAGraphMode.PIECEWISE or not is_cut)
        found += [Padding(size, is_whole) for size in _sizes(counts, limit) if size > 1 or not found]
    return sorted(found, key=lambda one: -one.num_tokens)


def attends(op: str) -> bool:
    return "attention" in op


def _sizes(counts: range, limit: int) -> list[int]:
    last = min(counts.stop - 1, limit)
    usual = (1, 2, 4, *range(8, 256, 8), *range(256, last, 16), last)
    return sorted({size for size in usual if counts.start <= size <= last})


def padding_writes(step: Step, padding: Padding) -> list[Write]:
    """They reach only past the step's counts."""
    size = padding.num_tokens
    seqs = min(size, len(step.context_lens)) if padding.captures_attention else 0
    fills = step.padding(size, seqs, size if padding.is_decode else 0)
    return [(int(one.storage_offset()) + first, end - first, value) for one, first, end, value in fills]


def stage_dummy(step: Step, cache: CacheSpec, num_tokens: int, is_decode: bool) -> None:
    """A step that stores nothing. Its sequences are as long as they can be, or else have one token each."""
    longest = 1 if is_decode else cache.max_context
    lengths = [min(longest, num_tokens - first) for first in range(0, num_tokens, longest)]
    step.num_tokens, step.num_seqs = num_tokens, len(lengths)
    step.num_logit_rows = min(num_tokens, len(step.logit_rows))
    host, spare = step.on_host, len(step.context_lens) - len(lengths)
    host.query_starts.numpy()[:] = [0, *accumulate(lengths), *[num_tokens] * spare]
    host.context_lens.numpy()[:] = lengths + [0] * spare
    step.query_starts.copy_(host.query_starts)
    step.context_lens.copy_(host.context_lens)
    assert step.seq_count is not None
    step.seq_count.fill_(len(lengths))
    for tensor in (step.token_ids, step.positions, step.logit_rows, step.sampling.edit_starts):
        tensor.zero_()
    step.sampling.temperature.zero_()
    if step.states:
        step.states.sources.fill_(-1)
        step.states.targets.fill_(-1)
    for one in (step, *step.other_groups):
        one.slots.fill_(-1)
        for tables in (one.block_tables, one.on_host.block_tables):
            tables[: len(lengths), : -(-lengths[0] // cache.block_size)].zero_()
