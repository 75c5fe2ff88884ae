"""A server on a free loopback port, for the benchmarks that need one."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def served(model: str, *flags: str) -> Iterator[int]:
    """Gives the port. Afterwards the server must drain, exit 0, and have logged no error."""
    command = [str(Path(sys.executable).with_name("fuseplane")), "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (found := re.search(r"serving \S+ at \S+:(\d+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield int(found[1])
        finally:
            process.terminate()
        if process.wait() or "error:" in log.read_text():
            sys.exit(log.read_text()[-4000:])
