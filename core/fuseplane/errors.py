"""Errors that a user can cause. Each message is one sentence that names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class FuseplaneError(Exception):
    """The base of every error that commands print without a traceback."""


class SettingsError(FuseplaneError, ValueError):
    """A setting is unknown, out of range, or impossible on this model or machine."""


class CheckpointError(FuseplaneError, ValueError):
    """A model's files are missing, damaged or of an unsupported kind."""


class RequestError(FuseplaneError, ValueError):
    """One request is refused. The engine and its other requests are unaffected."""


class CacheTooSmallError(RequestError):
    """The request is within the model's context, and needs more than the whole KV cache."""


class NonFiniteLogitsError(RequestError):
    """The model gave NaN or infinity for one request. The engine and its other requests are unaffected."""


class InvalidOutputError(RequestError):
    """The model has written a text that its JSON schema does not allow."""


class ChildProcessFailedError(RequestError):
    """The process that checks constraints was killed from outside, or did not start. The request is not at fault."""


class ReplicaDeadError(RequestError):
    """The data-parallel replica that ran this request has died. The request may be sent again."""


class PlatformError(FuseplaneError, RuntimeError):
    """No usable platform was found, or a backend is broken."""


class EngineDeadError(FuseplaneError, RuntimeError):
    """The engine has failed or been shut down, and takes no more work. A worker that is the cause is named by rank."""

    @classmethod
    def of(cls, what: str, error: BaseException) -> "EngineDeadError":
        """The error's own message may quote a prompt, so only its type is given."""
        return cls(f"the engine is dead, because {what} raised {type(error).__name__}; see the log, and start again")


def suggest(word: str, known: Iterable[str], otherwise: str | None = None, cutoff: float = 0.6) -> str:
    """The remedy for a word that is not known: the nearest known one if any is near, and by default else all."""
    names = list(dict.fromkeys(known))
    if matches := get_close_matches(word, names, n=1, cutoff=cutoff):
        return f"did you mean {matches[0]}?"
    if otherwise is not None:
        return otherwise
    return f"choose from {', '.join(names)}" if names else "leave it out"


def brief(error: BaseException) -> str:
    """The first line of someone else's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
