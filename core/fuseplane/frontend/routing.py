"""Choosing a replica for a request: the one that has most of its prompt cached, unless that one is overloaded."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fuseplane.engine.messages import NewRequest
from fuseplane.engine.sequence import root_key

_MOST_KEYS = 1 << 14  # for one replica. A larger cache is followed in runs of several blocks
# A replica is overloaded if it has more sequences than this factor times the fewest of any, and then some slack.
_LOAD_FACTOR = 1.25
# The slack for a prompt that is all cached. A prefix that several requests use at once is worth a second copy.
_SLACK, _SHARED_SLACK = 8, 2


@dataclass
class _Replica:
    load: int = 0  # unfinished sequences
    last_request: int = -1
    # The prefixes that it was sent, the longest unused first, each with the last request that had it.
    prefixes: OrderedDict[int, int] = field(default_factory=OrderedDict)


class Router:
    """It follows each cache from the prompts that it has sent there, so the replicas report nothing."""

    def __init__(self, count: int, block_size: int, num_blocks: int, max_num_seqs: int) -> None:
        """`num_blocks` is of one replica, and is 0 without prefix caching."""
        run = max(1, -(-num_blocks // _MOST_KEYS))
        self._capacity, self._max_num_seqs = num_blocks // run, max_num_seqs
        # The lengths of the prefixes that are followed. They double up to a run's, so that short prompts have some.
        self._ends = [block_size << power for power in range((run - 1).bit_length())]
        self._ends += range(run * block_size, num_blocks * block_size + 1, run * block_size)
        self._replicas = [_Replica() for _ in range(count)]
        self._holders: dict[int, int] = {}  # by prefix: a bit for each replica that has it
        self._unfinished: set[int] = set()

    def assign(self, request: NewRequest, candidates: Sequence[int]) -> int:
        """The request counts as load until `release`."""
        keys = self._keys(request)
        chosen = self._choose(request, keys, candidates)
        replica = self._replicas[chosen]
        replica.load += request.params.n
        replica.last_request = request.number
        self._unfinished.add(request.number)
        for key in reversed(keys):  # so that a prefix outlives what follows it
            replica.prefixes[key] = request.number
            replica.prefixes.move_to_end(key)
            self._holders[key] = self._holders.get(key, 0) | 1 << chosen
        self.forget(chosen, keep=self._capacity)
        return chosen

    def release(self, request: NewRequest, index: int) -> None:
        self._replicas[index].load -= request.params.n
        self._unfinished.discard(request.number)

    def forget(self, index: int, keep: int = 0) -> None:
        """A replica's cache has been emptied, but for its latest prefixes."""
        prefixes = self._replicas[index].prefixes
        while len(prefixes) > keep:
            key, _ = prefixes.popitem(last=False)
            if others := self._holders.pop(key) & ~(1 << index):
                self._holders[key] = others

    def _keys(self, request: NewRequest) -> list[int]:
        """A collision only costs a cache miss, so a quick hash will do."""
        tokens, keys = request.prompt_token_ids, []
        key = hash(root_key(request.cache_salt, request.lora.key if request.lora else None))
        for start, end in pairwise([0, *self._ends[: bisect_right(self._ends, len(tokens))]]):
            keys.append(key := hash((key, *tokens[start:end])))
        return keys

    def _choose(self, request: NewRequest, keys: list[int], candidates: Sequence[int]) -> int:
        replicas = self._replicas
        by_load = sorted(candidates, key=lambda index: (replicas[index].load, replicas[index].last_request))
        fewest, tried = replicas[by_load[0]].load, 0
        for length in range(len(keys), 0, -1):
            if not (holders := self._holders.get(keys[length - 1], 0) & ~tried):
                continue
            tried |= holders
            for index in (index for index in by_load if holders >> index & 1):
                replica = replicas[index]
                slack = _SHARED_SLACK if replica.prefixes[keys[length - 1]] in self._unfinished else _SLACK
                limit = _LOAD_FACTOR * fewest + slack * self._ends[length - 1] / len(request.prompt_token_ids)
                if replica.load <= limit and not fewest < self._max_num_seqs <= replica.load:
                    return index
        return by_load[0]
