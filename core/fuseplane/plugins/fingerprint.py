"""A digest of a plugin's source, so that an edit shows before a release does."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path

_BUILT = (".pyc", ".so")  # they follow from the source, and differ from host to host
_NOT_SOURCE = ("__pycache__", "reports")  # a run of the kit that writes its report there can still be resumed


def fingerprints(entries: Iterable[EntryPoint]) -> dict[str, str]:
    """Each plugin's version, and a digest of every top-level package that its distribution has."""
    digests: dict[str, bytes] = {}
    prints = {}
    for entry in entries:
        packages = packages_of(entry)
        for package in set(packages).difference(digests):
            digests[package] = sha256(b"".join(file.read_bytes() for file in _sources(package))).digest()
        digest = sha256(b"".join(digests[package] for package in packages)).hexdigest()
        prints[entry.name] = f"{entry.dist.version if entry.dist else ''} {digest}"
    return prints


def packages_of(entry: EntryPoint) -> list[str]:
    listed = (entry.dist and entry.dist.read_text("top_level.txt")) or ""
    return sorted({entry.module.partition(".")[0], *listed.split()})


def _sources(package: str) -> Iterator[Path]:
    if (spec := find_spec(package)) is None:
        return
    folders = spec.submodule_search_locations
    files = [file for folder in folders for file in Path(folder).rglob("*")] if folders else [Path(spec.origin or "")]
    for file in sorted(files):
        if file.suffix not in _BUILT and file.parent.name not in _NOT_SOURCE and file.is_file():
            yield file
