"""Make an environment that borrows this one's packages, in no time and with no download.

Usage: python scripts/overlay.py FOLDER [DISTRIBUTION...]. Those distributions are left out. What pip installs there
stays there.
"""

import os
import shutil
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path


def make_overlay(folder: Path, without: set[str]) -> None:
    venv.create(folder, clear=True, symlinks=True)
    sites = [path for path in map(Path, sys.path) if path.name in ("site-packages", "borrowed")]
    unwanted = [one for one in distributions() if one.name.lower().replace("_", "-") in without]
    hidden = {file.parts[0] for one in unwanted for file in one.files or ()}
    (borrowed := folder / "borrowed").mkdir()
    for entry in (entry for site in sites for entry in site.iterdir()):
        adds_a_site = entry.suffix == ".pth" and any(str(site) in entry.read_text() for site in sites)
        if entry.name not in hidden and not adds_a_site and not os.path.lexists(borrowed / entry.name):
            (borrowed / entry.name).symlink_to(entry)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (own / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")

    ours, theirs = Path(sys.executable).parent, folder / "bin"
    for command in ours.iterdir():
        if command.is_file() and not (theirs / command.name).exists() and command.stat().st_size < 1 << 12:
            shutil.copy(command, theirs)
            (theirs / command.name).write_bytes(command.read_bytes().replace(bytes(ours), bytes(theirs)))


if __name__ == "__main__":
    make_overlay(Path(sys.argv[1]).absolute(), set(sys.argv[2:]))
