"""Log lines that show that a slow load is still going."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("fuseplane")
FIRST_SECONDS, INTERVAL_SECONDS = 2.0, 5.0


@contextmanager
def logging_progress(status: Callable[[], str]) -> Iterator[None]:
    """A thread of its own writes the lines, since one weight can take long. A quick load logs nothing."""
    ended = threading.Event()

    def log() -> None:
        seconds = FIRST_SECONDS
        while not ended.wait(seconds):
            logger.info("loading weights: %s", status())
            seconds = INTERVAL_SECONDS

    thread = threading.Thread(target=log, name="fuseplane-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
