"""The scheduler and the block pool, with integers in place of a model."""

import random
from collections import Counter

import pytest

from fuseplane.config import EngineSettings
from fuseplane.engine.block_pool import BlockPool
from fuseplane.engine.scheduler import MAX_SCORED_TOKENS, Scheduler
from fuseplane.engine.sequence import Sequence


def contents(token_ids):
    """What belongs in each slot. Like a key or a value, it depends on every token up to its own."""
    states = [0]
    for token in token_ids:
        states.append(hash((states[-1], token)))
    return states[1:]


class Simulation:
    """Stands for the engine and the device. Each step checks what every sequence reads, then audits the blocks."""

    def __init__(self, num_blocks=64, num_swap_blocks=0, seed=0, **settings):
        self.settings = EngineSettings(model="none", **{"block_size": 8} | settings)
        self.now = 0.0
        self.scheduler = Scheduler(self.settings, num_blocks, num_swap_blocks, clock=lambda: self.now)
        self.size = self.settings.block_size
        self.cache = [[None] * self.size for _ in range(num_blocks)]
        self.swap = [None] * num_swap_blocks
        self.rng = random.Random(seed)
        self.final_lengths = {}  # of the sequences that run or wait
        self.scored = {}
        self.parked = []
        self.park_chance = 0
        self.events = Counter()

    def add(self, token_ids, num_outputs=1, parent=None, scores_prompt=False):
        sequence = Sequence(token_ids, self.now, scores_prompt)
        self.final_lengths[sequence], self.scored[sequence] = len(token_ids) + num_outputs, []
        self.scheduler.add(sequence, parent)
        return sequence

    def remove(self, sequence):
        self.final_lengths.pop(sequence, None)
        if sequence in self.parked:
            self.parked.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        batch = self.scheduler.schedule()
        assert bool(batch.chunks) == bool(self.final_lengths), "the scheduler is stuck"
        assert batch.num_tokens == sum(one.end - one.start for one in batch.chunks)
        assert batch.num_tokens <= self.settings.max_num_batched_tokens
        assert len({one.sequence for one in batch.chunks}) == len(batch.chunks) <= self.settings.max_num_seqs
        assert sum(len(one.scored) for one in batch.chunks) <= MAX_SCORED_TOKENS
        self._transfer(batch.transfers)
        self._compute(batch.chunks)
        self.now += 1
        self.scheduler.complete(batch)
        for chunk in batch.chunks:
            self.scored[chunk.sequence] += chunk.scored
            if chunk.samples:
                self._sample(chunk.sequence)
        self.audit()
        return [(chunk.sequence, chunk.start, chunk.end) for chunk in batch.chunks]

    def drain(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the sequences never finish")

    def audit(self):
        blocks, everyone = self.scheduler.blocks, [*self.final_lengths, *self.parked]
        assert {*self.scheduler.running, *self.scheduler.waiting} == self.final_lengths.keys()
        assert not self.scheduler.running.keys() & self.scheduler.waiting.keys()
        for pool, table in ((blocks.pool, "block_table"), (blocks.swap_pool, "swap_table")):
            held = Counter(block for sequence in everyone for block in getattr(sequence, table))
            assert held == {block: count for block, count in enumerate(pool.references) if count}
            assert sorted([*held, *pool._empty, *pool._cached]) == list(range(len(pool.references)))
            assert pool.num_free == pool.num_blocks - len(held) >= 0
            assert {block: key for key, block in pool._blocks_by_key.items()} == pool._keys
        for sequence in everyone:
            # Blocks are taken on demand: at most the last has room to spare.
            assert len(sequence.block_table or sequence.swap_table) == -(-sequence.num_computed_tokens // self.size)
        for block in blocks.pool._empty:
            self.cache[block] = [None] * self.size
        for block in blocks.swap_pool._empty:
            self.swap[block] = None

    def _transfer(self, transfers):
        for sources, targets, kind in (
            (self.cache, self.swap, "swap_out"),
            (self.cache, self.cache, "copies"),
            (self.swap, self.cache, "swap_in"),
        ):
            for source, target in getattr(transfers, kind):
                targets[target] = list(sources[source])
                self.events[kind] += 1

    def _compute(self, chunks):
        wanted = [contents(chunk.sequence.token_ids[: chunk.end]) for chunk in chunks]
        for (sequence, start, end, scored, samples), values in zip(chunks, wanted, strict=True):
            assert start == sequence.num_computed_tokens < end
            assert samples == (end == len(sequence.token_ids))
            assert all(start <= position < end for position in scored)
            for position in range(start, end):
                block = sequence.block_table[position // self.size]
                self.cache[block][position % self.size] = values[position]
        for chunk, values in zip(chunks, wanted, strict=True):
            assert [value for block in chunk.sequence.block_table for value in self.cache[block]][: chunk.end] == values

    def _sample(self, sequence):
        assert self.scored[sequence] == list(range(sequence.num_tokens_to_score))
        sequence.token_ids.append(self.rng.randrange(2))
        if len(sequence.token_ids) < self.final_lengths[sequence]:
            return
        self.events["finished"] += 1
        if self.rng.random() < self.park_chance:
            del self.final_lengths[sequence]
            self.scheduler.park(sequence)
            self.parked.append(sequence)
        else:
            self.remove(sequence)


def random_run(seed):
    rng = random.Random(seed)
    size, num_blocks, is_chunked = rng.choice([8, 8, 16, 64]), rng.choice([1, 2, 3, 5, 8, 20]), rng.random() < 0.8
    capacity = min(size * num_blocks, 300)
    simulation = Simulation(
        num_blocks,
        num_swap_blocks=rng.choice([0, 0, 2, 30]),
        seed=seed,
        block_size=size,
        max_num_seqs=rng.choice([1, 3, 16, 16]),
        max_num_batched_tokens=rng.choice([3, 17, 64, 400]) if is_chunked else capacity,
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=rng.random() < 0.7,
        scheduler_delay_factor=rng.choice([0, 0, 3]),
    )
    simulation.park_chance = 0.3
    stems = [rng.choices(range(2), k=capacity) for _ in range(3)]

    def add(tokens, **options):
        if len(tokens) <= capacity:
            simulation.add(tokens, rng.randint(1, min(capacity + 1 - len(tokens), 40)), **options)

    for _ in range(120):
        action = rng.choices(["arrive", "fork", "abort", "step"], [3, 2, 1, 10])[0]
        everyone = [*simulation.final_lengths, *simulation.parked]
        parents = [one for one in everyone if one.block_table or one in simulation.parked]
        if action == "arrive":
            tokens = rng.choice(stems)[: rng.randint(1, rng.choice([capacity // 3, capacity]))]
            add(tokens + rng.choices(range(2), k=rng.choice([0, 0, 3])), scores_prompt=rng.random() < 0.25)
        elif action == "fork" and parents:
            parent = rng.choice(parents)
            for _ in range(rng.randint(1, 3)):
                # The same tokens, as for `n`; or one more, as for a beam.
                tokens = [*parent.token_ids[: parent.num_computed_tokens], *rng.choices(range(2), k=rng.randrange(2))]
                add(tokens or [0], parent=parent)
        elif action == "abort" and everyone:
            simulation.remove(rng.choice(everyone))
        else:
            simulation.step()
        simulation.audit()
    simulation.drain()
    for sequence in list(simulation.parked):
        simulation.remove(sequence)
    assert simulation.scheduler.blocks.pool.num_held == simulation.scheduler.blocks.swap_pool.num_held == 0
    counters = simulation.scheduler.counters
    return simulation.events + Counter(
        recomputed=counters.preemptions - counters.swaps, hits=counters.prefix_hit_tokens
    )


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1200), marks=pytest.mark.slow)], ids=str)
def test_random_arrivals_forks_and_aborts_in_tiny_caches(seeds):
    events = Counter()
    for seed in seeds:
        try:
            events += random_run(seed)
        except Exception as error:
            error.add_note(f"in random_run({seed})")
            raise
    assert all(events[kind] > 50 for kind in ("finished", "copies", "swap_out", "swap_in", "recomputed", "hits"))


def test_a_long_prompt_goes_in_chunks_beside_those_that_decode():
    simulation = Simulation(max_num_batched_tokens=10)
    short = simulation.add([1, 2], 9)
    simulation.step()
    long = simulation.add(range(20))
    assert [simulation.step() for _ in range(3)] == [
        [(short, 2, 3), (long, 0, 9)],
        [(short, 3, 4), (long, 9, 18)],
        [(short, 4, 5), (long, 18, 20)],
    ]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    simulation = Simulation(max_num_batched_tokens=10, enable_chunked_prefill=False)
    first, second = simulation.add(range(6)), simulation.add(range(6))
    assert [simulation.step(), simulation.step()] == [[(first, 0, 6)], [(second, 0, 6)]]


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    first, second = simulation.add([*range(32), 1]), simulation.add([*range(32), 2, 2])
    assert simulation.step() == [(first, 0, 33), (second, 32, 34)]


def test_a_block_is_not_reused_after_another_beginning():
    simulation = Simulation()
    simulation.add([*[1] * 8, *[2] * 8, 0])
    simulation.add([*[3] * 8, 0])
    simulation.drain()
    sequence = simulation.add([*[3] * 8, *[2] * 8, 0])
    assert simulation.step() == [(sequence, 8, 17)]


def test_draft_tokens_do_not_move_a_block_that_their_step_has_published():
    scheduler = Scheduler(EngineSettings(model="none", block_size=8), 8, 0)
    scheduler.add(drafting := Sequence(range(7)))
    scheduler.complete(scheduler.schedule())
    drafting.token_ids.append(7)
    scheduler.add(sharing := Sequence(range(12)))
    scheduler.add_guesses(scheduler.schedule(), {drafting: [8, 9]})
    assert drafting.block_table[0] == sharing.block_table[0] and not scheduler.blocks.take_transfers().copies


def test_forks_share_full_blocks_and_copy_the_last():
    simulation = Simulation(enable_prefix_caching=False)
    parent = simulation.add(range(20), 5)
    simulation.step()
    for _ in range(3):
        simulation.add(range(20), 5, parent)
    simulation.step()
    assert (simulation.scheduler.blocks.pool.num_held, simulation.events["copies"]) == (2 + 4, 3)


@pytest.mark.parametrize(("num_swap_blocks", "resumes_at"), [(0, 0), (4, 8)], ids=["recompute", "swap"])
def test_the_latest_gives_way(num_swap_blocks, resumes_at):
    simulation = Simulation(2, num_swap_blocks, enable_prefix_caching=False)
    first, second = simulation.add(range(8), 2), simulation.add(range(8), 2)
    simulation.step()
    assert [simulation.step(), simulation.step()] == [[(first, 8, 9)], [(second, resumes_at, 9)]]


@pytest.mark.parametrize(("factor", "steps_waited"), [(0, 0), (0.5, 1), (2.5, 3)])
def test_the_delay_factor_gathers_prompts_only_while_others_decode(factor, steps_waited):
    simulation = Simulation(scheduler_delay_factor=factor)
    simulation.add([1], 20)
    simulation.step()
    simulation.add([2])
    assert [len(simulation.step()) for _ in range(steps_waited + 1)] == [1] * steps_waited + [2]
    simulation.drain()
    simulation.add([3])
    assert simulation.step()


def test_the_pool_takes_empty_blocks_then_new_ones_then_the_stalest_cached():
    pool = BlockPool(4)
    head, tail, plain = (pool.allocate() for _ in range(3))
    pool.publish(head, b"head")
    pool.publish(tail, b"tail")
    pool.release([head, tail, plain])
    assert [pool.allocate() for _ in range(3)] == [plain, 3, tail]
    assert (pool.find(b"head"), pool.find(b"tail")) == (head, None)
