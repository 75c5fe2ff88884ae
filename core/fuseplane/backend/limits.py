"""Which steps a device can run, and the shapes to which they are padded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from fuseplane.errors import PlatformError

# A bucket has room for the most that any of its steps may ask for, so these are less than other devices allow.
BUCKET_SCORED_TOKENS = 16  # prompt positions whose logits are wanted
BUCKET_EDITS = 1 << 16  # tokens with a logit bias or a penalty


@dataclass(frozen=True)
class StepLimits:
    """The scheduler keeps to these. A sequence decodes if it has one token left to compute, and otherwise prefills."""

    max_prefills: int | None = None  # most sequences that prefill in one step
    mixes_prefill: bool = True  # if not, a step either prefills or decodes, and the two take turns
    max_batch_context: int | None = None  # most that a step's sequences times its longest context may be, once padded

    def __post_init__(self) -> None:
        _require_positive(self, (one for one in (self.max_prefills, self.max_batch_context) if one is not None))


@dataclass(frozen=True)
class Buckets:
    """The sizes that a step is padded up to. The engine's own limit ends each list, and larger sizes are dropped."""

    seqs: tuple[int, ...] = ()  # up to max_num_seqs
    tokens: tuple[int, ...] = ()  # of a step that prefills, up to max_num_batched_tokens
    contexts: tuple[int, ...] = ()  # of a step's longest sequence, up to max_model_len

    def __post_init__(self) -> None:
        _require_positive(self, (*self.seqs, *self.tokens, *self.contexts))


class Bucket(NamedTuple):
    """The shape of a padded step."""

    tokens: int
    seqs: int
    context: int
    is_decode: bool  # each sequence has one token

    @property
    def logit_rows(self) -> int:
        return min(self.tokens, self.seqs + BUCKET_SCORED_TOKENS)


class StepShapes:
    """A device's limits and buckets, under one engine's settings."""

    def __init__(
        self, limits: StepLimits | None, buckets: Buckets | None, max_tokens: int, max_seqs: int, max_context: int
    ) -> None:
        self.limits, self._declared, self._max_tokens = limits or StepLimits(), buckets, max_tokens
        self._bound = self.limits.max_batch_context or inf
        self._seqs = _up_to(buckets.seqs, min(max_seqs, max_tokens)) if buckets else []
        self.max_context = int(min(max_context * self._least_seqs, self._bound) // self._least_seqs)  # of one alone
        self._contexts = _up_to(buckets.contexts, self.max_context) if buckets else []
        self.buckets = sorted(self._every_bucket(), key=lambda one: (not one.is_decode, one))

    def allows(self, num_seqs: int, context: int) -> bool:
        return _padded(num_seqs, self._seqs) * _padded(context, self._contexts) <= self._bound

    def bucket_for(self, num_tokens: int, num_seqs: int, context: int) -> Bucket:
        """The smallest. There is one for each step that the limits allow."""
        fitting = (one for one in self.buckets if one.is_decode == (num_tokens == num_seqs))
        return next(
            one for one in fitting if one.tokens >= num_tokens and one.seqs >= num_seqs and one.context >= context
        )

    @property
    def _least_seqs(self) -> int:
        return _padded(1, self._seqs)

    def _every_bucket(self) -> Iterator[Bucket]:
        if self._declared is None:
            return
        most = self._seqs[-1] if self.limits.mixes_prefill else self.limits.max_prefills or self._seqs[-1]
        for context in self._contexts:
            allowed = [seqs for seqs in self._seqs if seqs * context <= self._bound]
            yield from (Bucket(seqs, seqs, context, True) for seqs in allowed)
            for seqs in {min(seqs, most) for seqs in allowed}:
                sizes = _up_to(self._declared.tokens, min(self._max_tokens, seqs * context))
                yield from (Bucket(tokens, seqs, context, False) for tokens in sizes if tokens >= max(seqs, 2))


def _up_to(sizes: Iterable[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in (*sizes, limit)})


def _padded(count: int, sizes: list[int]) -> int:
    return next((size for size in sizes if size >= count), count)


def _require_positive(declared: object, numbers: Iterable[int]) -> None:
    if any(number < 1 for number in numbers):
        raise PlatformError(f"{declared} has a number below 1; correct it")
