"""Errors in OpenAI's shape, and in Anthropic's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuseplane import errors

CACHE_TOO_SMALL = "cache_too_small"
_KINDS: dict[type[Exception], tuple[int, str]] = {
    errors.CacheTooSmallError: (400, CACHE_TOO_SMALL),
    errors.ChildProcessFailedError: (503, "grammar_process_failed"),
    errors.InvalidOutputError: (500, "invalid_output"),
    errors.NonFiniteLogitsError: (500, "non_finite_logits"),
    errors.ReplicaDeadError: (503, "replica_died"),
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(errors.FuseplaneError):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        """Anthropic's clients know by its first words that a conversation must be shortened."""
        message = f"prompt is too long: {self}" if self.code == "context_length_exceeded" else str(self)
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


@contextmanager
def as_api_errors() -> Iterator[None]:
    """Gives the engine's errors their status."""
    try:
        yield
    except (errors.RequestError, errors.SettingsError) as error:
        code = "context_length_exceeded" if "maximum context length" in str(error) else None
        status, code = _KINDS.get(type(error), (400, code))
        raise ApiError(str(error), status, code=code) from None
    except errors.EngineDeadError as error:
        raise dead_engine(str(error)) from None


def full_queue(limit: int) -> ApiError:
    return ApiError(f"the queue is full, at {limit} prompts; try again shortly", 429, code="queue_full")


def dead_engine(failure: str) -> ApiError:
    """A worker's traceback, which follows the first line, is for the operator alone."""
    return ApiError(failure.partition(", with this traceback")[0], 503, code="engine_unavailable")
