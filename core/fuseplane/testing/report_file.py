"""A run's report on disk. It is whole after each result, so a run that is killed can be resumed from it."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuseplane.errors import SettingsError
from fuseplane.testing.outcome import OUT_OF_TIME, Result
from fuseplane.testing.report import FORMAT, as_text, make_report, pin_sources

if TYPE_CHECKING:
    from fuseplane.testing.session import Session

# A result holds only for a run that is the same in all of these, here with their names for the user.
_SAME_RUN = {
    "platform": "platform",
    "device": "device",
    "libraries": "set of vendor libraries",
    "source": "source code",
    "versions.python": "Python",
    "versions.torch": "PyTorch",
    "settings.seed": "--seed",
    "settings.model": "--model",
    "settings.additional_config": "--additional-config",
}


class ReportFile:
    def __init__(self, path: Path, session: "Session") -> None:
        self.path, self._session = path, session
        self.results: dict[str, Result] = {}
        self._begin, self._earlier_seconds = time.monotonic(), 0.0
        pin_sources(session.subject)
        if session.settings.resume and path.is_file() and path.stat().st_size:
            self._resume()

    @property
    def pending(self) -> list[str]:
        return [name for name in self._session.names if name not in self.results]

    def add(self, result: Result) -> None:
        self.results[result.name] = result
        if self.path.is_file() or not self.path.exists():
            target = self.path.resolve()
            (partial := target.with_name(f".{target.name}.partial")).write_text(as_text(self._report()))
            partial.replace(target)
        elif not self.pending:  # a pipe or a terminal cannot be rewritten
            self.path.write_text(as_text(self._report()))

    def _report(self) -> dict[str, Any]:
        session = self._session
        results = [self.results[name] for name in session.all_names if name in self.results]
        seconds = self._earlier_seconds + time.monotonic() - self._begin
        return make_report(session.subject, results, session.versions, seconds, self.pending)

    def _resume(self) -> None:
        remedy = "name another file with --report, or leave out --resume to start again"
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] != FORMAT:
                raise SettingsError(f"{self.path} is a report of format {stored['format']}, not {FORMAT}; {remedy}")
            current = self._report()
            changed = [name for key, name in _SAME_RUN.items() if _value(stored, key) != _value(current, key)]
            results = [Result(**one) for one in stored["checks"]]
            self._earlier_seconds = float(stored["seconds"])
        except SettingsError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SettingsError(f"{self.path} is not a report of `fuseplane check`; {remedy}") from None
        if changed:
            raise SettingsError(f"{self.path} is from a run with a different {' and '.join(changed)}; {remedy}")
        self._session.versions |= stored["versions"]
        self.results = {one.name: one for one in results if one.message != OUT_OF_TIME}


def _value(report: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    return (report[section] if section else report).get(name)
