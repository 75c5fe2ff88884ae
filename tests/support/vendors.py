"""Vendors' packages as test fixtures. Each has a folder of its own, so that no backend finds it installed."""

import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path


def vendor_folder(requirements):
    """Where the pinned packages of that file are installed, without their dependencies. The first call is slow."""
    root = Path(os.environ.get("FUSEPLANE_TEST_VENDORS") or Path(sys.prefix) / "vendors")
    folder = root / f"{requirements.stem}-{sha256(requirements.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        partial = folder.with_suffix(f".{os.getpid()}")
        options = ["--quiet", "--no-deps", "--no-compile", "--target", partial, "--requirement", requirements]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        partial.rename(folder)
    return folder
