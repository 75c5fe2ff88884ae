"""Probes of an engine's paged cache."""

import torch


def poison_free_blocks(llm):
    """Before each later step, fill every block that is neither held nor cached with NaN. Keep the cache small."""
    engine, step = llm.engine, llm.engine.step

    def poisoned_step():
        pool, blocks = engine.scheduler.blocks.pool, engine.runner.cache.blocks
        assert blocks.nbytes < 1 << 28, "give num_gpu_blocks_override"
        free = [*pool._empty, *range(len(pool.references), pool.num_blocks)]
        blocks.view(torch.uint8)[free] = 0xFF  # NaN in every floating-point type
        return step()

    engine.step = poisoned_step


def assert_idle(llm):
    stats = llm.get_stats()
    assert (stats.num_running, stats.num_waiting, stats.num_held_blocks) == (0, 0, 0)
    assert llm.engine.scheduler.blocks.swap_pool.num_held == 0
