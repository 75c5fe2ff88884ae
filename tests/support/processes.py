"""What a process holds, read from /proc."""

import time
from contextlib import suppress
from pathlib import Path

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_gone(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


def listening(pid=None):
    """The (address, port) of each TCP socket that a process listens on, or that any does."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir() if pid else ():
        with suppress(OSError):
            links.add(str(descriptor.readlink()))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    own = [row[1].split(":") for row in rows if row[3] == "0A" and (not pid or f"socket:[{row[9]}]" in links)]
    return {(address, int(port, 16)) for address, port in own}
