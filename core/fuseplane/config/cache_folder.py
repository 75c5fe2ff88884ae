"""Where caches that outlive a process are kept."""

import os
from pathlib import Path


def cache_folder(given: str | None = None) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = given or os.environ.get("FUSEPLANE_CACHE_DIR") or f"{caches}/fuseplane"
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 - Path's own raises where there is no home
