"""The engine's running figures."""

import time
from dataclasses import dataclass, replace

from fuseplane.log import logger

_LOG_SECONDS = 10.0


@dataclass
class EngineStats:
    """Totals since the engine started, and the state of this moment."""

    num_steps: int = 0
    busy_seconds: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0  # from arrival, summed over the first tokens
    later_tokens: int = 0
    later_token_seconds: float = 0.0  # from first to last token, summed over finished completions
    guessed_tokens: int = 0  # draft tokens, of speculative decoding
    accepted_tokens: int = 0  # those of them that were accepted
    preemptions: int = 0
    swaps: int = 0  # the preemptions that swapped
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    num_running: int = 0
    num_waiting: int = 0
    num_blocks: int = 0
    num_held_blocks: int = 0
    num_state_slots: int = 0  # of recurrent state
    num_held_state_slots: int = 0

    def __add__(self, other: "EngineStats") -> "EngineStats":
        return EngineStats(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def totals(self) -> "EngineStats":
        """What remains of an engine that has died."""
        state = "num_running", "num_waiting", "num_blocks", "num_held_blocks", "num_state_slots", "num_held_state_slots"
        return replace(self, **dict.fromkeys(state, 0))

    @property
    def mean_time_to_first_token(self) -> float:
        return self.first_token_seconds / max(self.first_tokens, 1)

    @property
    def mean_time_per_output_token(self) -> float:
        return self.later_token_seconds / max(self.later_tokens, 1)

    @property
    def generated_tokens_per_second(self) -> float:
        return self.generated_tokens / self.busy_seconds if self.busy_seconds else 0.0

    @property
    def cache_usage(self) -> float:
        """Of the blocks or of the state slots, whichever are fuller."""
        blocks = self.num_held_blocks / max(self.num_blocks, 1)
        return max(blocks, self.num_held_state_slots / max(self.num_state_slots, 1))

    @property
    def prefix_hit_rate(self) -> float:
        return self.prefix_hit_tokens / max(self.prefix_queried_tokens, 1)


class StatsLog:
    """Logs a line now and then, while the engine is busy."""

    def __init__(self) -> None:
        self._last = EngineStats()
        self.due = time.monotonic() + _LOG_SECONDS

    def write(self, stats: EngineStats, now: float) -> None:
        seconds = stats.busy_seconds - self._last.busy_seconds
        logger.info(
            "%.0f prompt and %.0f generated tokens/s; %d running, %d waiting; cache %.1f%% used, %.1f%% prefix hits",
            (stats.prompt_tokens - self._last.prompt_tokens) / seconds,
            (stats.generated_tokens - self._last.generated_tokens) / seconds,
            stats.num_running,
            stats.num_waiting,
            100 * stats.cache_usage,
            100 * stats.prefix_hit_rate,
        )
        self._last, self.due = replace(stats), now + _LOG_SECONDS
