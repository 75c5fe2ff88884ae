"""The whole engine, with hashes in place of a model: nothing that it does to save time or room changes a token."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from math import nan
from types import SimpleNamespace

import pytest

from fuseplane import SamplingParams
from fuseplane.config import EngineSettings
from fuseplane.config.speculative import SpeculativeConfig
from fuseplane.engine import state_manager
from fuseplane.engine.engine import Engine
from fuseplane.engine.messages import NewRequest, Suppression
from fuseplane.engine.speculation.ngram import NgramProposer
from fuseplane.engine.token_filter import TokenFilter
from fuseplane.outputs import Logprob
from fuseplane.worker.messages import NO_TOKEN

SIZE, STOP, BAD = 8, 7, 9  # the block size, and two tokens
EXTRAS = [{}] * 4 + [{"logprobs": 0}, {"prompt_logprobs": 0}, {"frequency_penalty": 1}, {"min_tokens": 3}]
WINDOWS = [(None,), (5,), (20,), (None, 9), (16, None, 3)]


class HashRunner:
    """A layer for each cache group, then a recurrent one. None stands for NaN, and a bad token spoils its chunk."""

    def __init__(self, windows, is_asynchronous):
        self.windows, self.is_asynchronous = windows, is_asynchronous
        self.cache, self.swap = (defaultdict(lambda: [0] * SIZE) for _ in range(2))
        self.tables = defaultdict(list)  # by group and row
        self.slots = {}
        self.tokens, self.states = [], []
        self.num_resampled = 0
        self.sent = []  # for each step, its changes to the block tables

    def execute(self, data):
        transfers, columns = data.transfers, data.columns
        for sources, targets, pairs in (
            (self.cache, self.swap, transfers.swap_out),
            (self.cache, self.cache, transfers.copies),
            (self.swap, self.cache, transfers.swap_in),
        ):
            targets.update({target: list(sources[source]) for source, target in pairs})
        self.sent.append(data.table_changes)
        for group, row, start, blocks, has_slid in data.table_changes:
            table = self.tables[group, row]
            table[:] = [*(blocks[:1] * start if has_slid else table[:start]), *blocks]
        hidden = [token if token >= 0 else max(self.tokens[-1 - token], 0) for token in columns["token_ids"]]
        positions, starts = columns["positions"], columns["query_starts"]
        spans = list(map(range, starts, starts[1:]))
        for rows in spans:
            if BAD in hidden[rows.start : rows.stop]:
                hidden[rows.start : rows.stop] = [None] * len(rows)
        for group, window in enumerate(self.windows):
            for slot, value in zip(columns[f"slots {group}"], hidden, strict=True):
                self.cache[slot // SIZE][slot % SIZE] = value
            for index, rows in enumerate(spans):
                values = [value for block in self.tables[group, index] for value in self.cache[block]]
                for row in rows:
                    seen = values[: positions[row] + 1][-(window or 0) :]
                    hidden[row] = None if None in seen else hash(tuple(seen))
        # Backwards, because the sequence that leaves a snapshot comes before any that could read it too early.
        for source, rows in reversed(list(zip(columns.get("state_sources", ()), spans, strict=False))):
            state = self.slots[source] if source >= 0 else 0
            for row in rows:
                state = hidden[row] = None if None in (state, hidden[row]) else hash((state, hidden[row]))
                self.slots[columns["state_targets"][row]] = state
        self.states = [hidden[row] for row in columns["logit_rows"]]
        return self._sample(columns)

    def resample(self, columns, count):
        self.num_resampled += 1
        return self._sample(columns)

    def score(self, rows, tokens, counts):
        pairs = [(self.states[row], token if token >= 0 else self.tokens[row]) for row, token in zip(rows, tokens)]  # noqa: B905
        return self._results([{token: Logprob(nan if state is None else state, 1)} for state, token in pairs])

    def _sample(self, columns):
        """Every bias and penalty of a row goes into its choice."""
        self.tokens, starts = [], columns["edit_starts"]
        for row, key in enumerate(columns.get("keys", ())):
            own = range(starts[row], starts[row + 1])
            edits = hash(frozenset((columns["edit_tokens"][one], *columns["edit_values"][one]) for one in own))
            state = self.states[row]
            rng = random.Random((state or 0) ^ key ^ edits)
            mask = columns["mask_bits"][index, 0] if (index := columns["mask_indices"][row]) >= 0 else -1
            weights = [weight * (mask >> token & 1) for token, weight in {1: 30, 2: 8, STOP: 1}.items()]
            self.tokens.append(NO_TOKEN if state is None else rng.choices([1, 2, STOP], weights)[0])
        return self._results(self.tokens)

    def _results(self, values):
        return iter(values) if self.is_asynchronous else values


def make_engine(windows, num_blocks, num_swap_blocks=0, mode="plain", num_state_slots=0, **settings):
    plan = SimpleNamespace(
        settings=EngineSettings(model="none", block_size=SIZE, **settings),
        ranges=[],
        cache=SimpleNamespace(dtype=""),
        step_shapes=None,
    )
    memory = SimpleNamespace(
        num_blocks=num_blocks, num_swap_blocks=num_swap_blocks, windows=windows, num_state_slots=num_state_slots
    )
    model = SimpleNamespace(max_context=70, pooling=None, config=SimpleNamespace(vocab_size=10, is_encoder=False))
    speculation = SpeculativeConfig(method="ngram", disable_by_batch_size=99)
    proposer = NgramProposer(speculation, None) if mode == "drafts" else None
    return Engine(model, plan, memory, HashRunner(windows, mode == "ahead"), None, proposer)


def random_requests(rng, capacity):
    stem = rng.choices([1, 2], k=capacity)
    for number in range(12):
        prompt = [*stem[: rng.randrange(capacity - 1)], rng.choice([1, 2, 3, 4, BAD])]
        max_tokens = min(rng.choice([1, 2, 3, 30]), capacity - len(prompt))
        params = SamplingParams(n=rng.choice([1, 1, 2, 5]), **rng.choice(EXTRAS))
        request = NewRequest(number, prompt, params, max_tokens, number, {STOP}, Suppression())
        request.priority = rng.choice([0, 0, 0, -1, 1])
        if rng.random() < 0.2:
            words = rng.choice([[(1,)], [(1, 1, 1)], [(1, 1), (1, 2), (1, STOP)]])
            request.token_filter = TokenFilter(10, [1, 2, STOP], words)
        if rng.random() < 0.1:
            request = replace(request, suppression=Suppression(first=frozenset([3]), bad_words=((2, 4),)))
        yield request


def run(engine, requests, rng=None):
    """With `rng`, requests arrive over time, and some are stopped or aborted. Returns those that were cut short too."""
    tokens, cut, waiting = defaultdict(list), set(), list(requests)
    while waiting or engine.has_work:
        while waiting and (not rng or rng.random() < 0.4):
            engine.add(waiting.pop())
        if rng and rng.random() < 0.02:
            engine.clear_prefix_cache()
        for update in engine.step():
            own = tokens[update.number, update.completion]
            own += update.prefill.logprobs if update.prefill else []
            own += [*(update.logprobs or update.token_ids), *filter(None, [update.finish_reason])]
            if rng and rng.random() < 0.02:
                cut.add(update.number)
                engine.stop(update.number, update.completion) if rng.random() < 0.7 else engine.abort(update.number)
    blocks = engine.scheduler.blocks
    assert blocks.pool.num_held == blocks.swap_pool.num_held == len(engine._requests) == 0
    assert not blocks.states or blocks.states.pool.num_held == 0
    return tokens, cut


def test_only_changes_to_block_tables_are_sent():
    """The first of six sequences ends early, and the last takes its row. The second cache group has a window."""
    engine, params = make_engine((None, 9), 100, mode="ahead"), SamplingParams()
    run(
        engine,
        [NewRequest(one, [3] * 40, params, 5 if one == 5 else 28, one, set(), Suppression()) for one in range(6)],
    )
    changes = [change for step in engine.runner.sent[1:] for change in step]
    assert [(one.row, len(one.blocks)) for one in changes if one.group == 0 and len(one.blocks) > 2] == [(0, 6)]
    assert max(len(one.blocks) for one in changes if one.group == 1) <= 3
    assert sum(not step for step in engine.runner.sent) > len(engine.runner.sent) // 2


@pytest.mark.parametrize(
    ("seeds", "has_state"),
    [
        (range(30), False),
        (range(30), True),
        pytest.param(range(30, 200), False, marks=pytest.mark.slow),
        pytest.param(range(30, 100), True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tokens_are_those_of_a_roomy_engine(seeds, has_state, monkeypatch):
    monkeypatch.setattr(state_manager, "MIN_SAVED_TOKENS", 8)
    events = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        windows = rng.choice(WINDOWS)
        engine = make_engine(
            windows,
            num_blocks=rng.choice([2, 3, 5, 9]),
            num_swap_blocks=rng.choice([0, 3, 30]),
            mode=rng.choice(["plain", "ahead", "ahead", "drafts"]),
            max_num_seqs=rng.choice([2, 16]),
            max_num_batched_tokens=rng.choice([5, 17, 100]),
            enable_prefix_caching=rng.random() < 0.8,
            num_state_slots=rng.choice([1, 2, 4, 8, 40]) if has_state else 0,
        )
        requests = list(random_requests(rng, engine.info.cache_tokens))
        roomy = make_engine(windows, 1000, num_state_slots=1000 * has_state, enable_prefix_caching=False)
        expected, _ = run(roomy, requests)
        found, cut = run(engine, requests, rng)
        for key, own in expected.items():
            assert found[key] == (own[: len(found[key])] if key[0] in cut else own), f"with seed {seed}"
            events[own[-1]] += 1
        events.update(vars(engine.stats()), resampled=engine.runner.num_resampled)
    assert all(events[kind] > 10 for kind in ("stop", "length", "error", "swaps", "accepted_tokens", "resampled"))
