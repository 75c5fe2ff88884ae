"""How many threads to run while other processes want the same cores.

Every thread waits at each barrier for the slowest, so one thread that shares its core halves the speed of all. It is
better left out.
"""

_WINDOW_SECONDS = 0.1
_STARVED_CORES = 0.3  # a thread beside one busy process loses 0.5
# In windows. A passing disturbance changes nothing, and a lasting one is probed ever more rarely.
_PATIENCE, _SHORTEST_HOLD, _LONGEST_HOLD = 3, 4, 32


class ThreadGovernor:
    def __init__(self, most: int) -> None:
        self.count = self._most = most
        self._seconds = self._cpu_seconds = 0.0
        self._hold = _SHORTEST_HOLD
        self._left = _PATIENCE  # windows until the count changes

    def observe(self, seconds: float, cpu_seconds: float) -> None:
        """Takes the length of a parallel region, and the processor time that the process had in it."""
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if self._seconds >= _WINDOW_SECONDS:
            self._judge(self._cpu_seconds / self._seconds)
            self._seconds = self._cpu_seconds = 0.0

    def _judge(self, cores: float) -> None:
        is_starved = cores < self.count - _STARVED_CORES
        if self.count < self._most:
            self._left -= int(self._seconds / _WINDOW_SECONDS)  # a prompt's step outlasts many windows
            if is_starved:  # then every core is shared, and more threads win more of them
                self.count, self._left = self._most, _LONGEST_HOLD
            elif self._left <= 0:
                self.count, self._left = self._most, 1
        elif not is_starved:
            self._hold, self._left = _SHORTEST_HOLD, _PATIENCE
        elif self._left > 1:
            self._left -= 1
        else:
            self.count, self._left = max(1, int(cores + _STARVED_CORES / 2)), self._hold
            self._hold = min(2 * self._hold, _LONGEST_HOLD)
