"""Answering a batch's requests through the server's handlers, a bounded number at a time."""

import asyncio
import random
import sys
from collections import deque
from itertools import islice
from typing import Any

from tqdm import tqdm

from fuseplane.async_llm import AsyncLLM
from fuseplane.errors import FuseplaneError
from fuseplane.log import log_fault
from fuseplane.serving.api import Api
from fuseplane.serving.batch_input import MAX_CHARACTERS, UNDECODED, BatchInput, Record
from fuseplane.serving.batch_output import BatchOutput
from fuseplane.serving.bodies import parse_json, to_json
from fuseplane.serving.errors import CACHE_TOO_SMALL, ApiError
from fuseplane.serving.settings import ApiSettings

# Finished rows wait for the earlier ones. Past these limits, no request starts until the earliest has finished.
MAX_WAITING_ROWS = 4096
MAX_WAITING_BYTES = 64 << 20
# A request without an envelope goes to the route of the first of these fields that it has.
_PLAIN_ROUTES = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
    **dict.fromkeys(("queries", "text_1"), "/score"),
}


def answer_batch(llm: AsyncLLM, settings: ApiSettings, requests: BatchInput, output: BatchOutput) -> None:
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=requests.count, initial=output.num_rows, desc="Requests", mininterval=interval, miniters=1) as bar:
        asyncio.run(_BatchRun(Api(llm, settings), output, bar).run(requests))


class _BatchRun:
    def __init__(self, api: Api, output: BatchOutput, bar: "tqdm[Any]") -> None:
        self._api = api
        self._output = output
        self._bar = bar
        # Twice a step's worth, so that the next requests are ready when places come free.
        self._max_running = 2 * api.thread.engine.settings.max_num_seqs
        self._unwritten: deque[asyncio.Task[tuple[bytes, bool]]] = deque()
        self._num_running = self._waiting_bytes = 0
        self._has_news = asyncio.Event()

    async def run(self, requests: BatchInput) -> None:
        """Writes the rows that the output lacks. A row's seed follows from its place, wherever the run begins."""
        seeds = random.Random(self._api.thread.engine.settings.seed)
        rows = ((place, record, seeds.getrandbits(64)) for place, record in enumerate(requests, 1))
        try:
            for row in islice(rows, self._output.num_rows, None):
                while self._is_full:
                    await self._write_finished()
                self._num_running += 1
                self._unwritten.append(asyncio.create_task(self._row(*row)))
            while self._unwritten:
                await self._write_finished()
        finally:
            for task in self._unwritten:
                task.cancel()
            await asyncio.gather(*self._unwritten, return_exceptions=True)

    @property
    def _is_full(self) -> bool:
        return (
            self._num_running >= self._max_running
            or len(self._unwritten) - self._num_running >= MAX_WAITING_ROWS
            or self._waiting_bytes >= MAX_WAITING_BYTES
        )

    async def _write_finished(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()
        while self._unwritten and self._unwritten[0].done():
            row, has_failed = self._unwritten.popleft().result()
            self._output.write(row, has_failed)
            self._waiting_bytes -= len(row)
            self._bar.set_postfix_str(f"{self._output.num_failed} failed", refresh=False)
            self._bar.update()

    async def _row(self, place: int, record: Record, seed: int) -> tuple[bytes, bool]:
        row_id = self._output.job.row_id(place)
        row: dict[str, Any] = {"id": row_id, "custom_id": str(record.number), "response": None, "error": None}
        try:
            fields = _read_fields(record)
            row["custom_id"] = _custom_id(fields.pop("custom_id", None), row["custom_id"])
            status, body = 200, await self._answer(*_route(fields), seed, record.line)
        except ApiError as error:
            if error.status == 503 or error.code == CACHE_TOO_SMALL:  # the line is not at fault, and is left for later
                raise FuseplaneError(f"line {record.line}: {error} (the job then resumes from there)") from None
            status, body = error.status, error.body()
            code = error.code or body["error"]["type"]
            row["error"] = {"code": code, "message": f"line {record.line}: {error}", "line": record.line}
        finally:
            self._num_running -= 1
            self._has_news.set()
        row["response"] = {"status_code": status, "request_id": row_id.removeprefix("batch_"), "body": body}
        data = f"{to_json(row)}\n".encode()
        self._waiting_bytes += len(data)
        return data, status != 200

    async def _answer(self, url: str, body: Any, seed: int, line: int) -> dict[str, Any]:
        try:
            return await self._api.answer(url, body, seed)
        except ApiError:
            raise
        except Exception as error:  # or every later run would stop at the same line
            log_fault(f"line {line} failed", error)
            raise ApiError("the request met a fault in Fuseplane; the log has the details", 500) from None


def _read_fields(record: Record) -> dict[str, Any]:
    if len(record.text) > MAX_CHARACTERS:
        raise ApiError(f"the request has more than {MAX_CHARACTERS} characters; shorten it", 413)
    if UNDECODED in record.text:
        raise ApiError("the request holds bytes that are not Unicode text; save the file as UTF-8")
    try:
        fields = parse_json(record.text)
    except ApiError as error:  # it counts lines from the request's own start
        raise ApiError(str(error).replace(": line 1 column", " at column").replace(" at at ", " at ")) from None
    if not isinstance(fields, dict):
        raise ApiError('the request is not a JSON object; write it as {"prompt": ...} or {"messages": ...}')
    return fields


def _custom_id(given: Any, otherwise: str) -> str:
    if given is not None and type(given) not in (str, int):
        raise ApiError("custom_id is not a string; put it in quotes", param="custom_id")
    return otherwise if given is None else str(given)


def _route(fields: dict[str, Any]) -> tuple[str, Any]:
    """The URL and the body, of an envelope or of a plain request."""
    url = None
    body: Any = fields
    if fields.keys() & {"body", "url"}:
        if unknown := sorted(fields.keys() - {"method", "url", "body"}):
            raise ApiError(f"{unknown[0]!r:.60} is not a field of an envelope; put it in the body, or leave it out")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise ApiError(f"the method {fields['method']!r:.60} is not served; use POST", 405, param="method")
        url, body = fields.get("url"), fields.get("body")
        if not isinstance(body, dict):
            raise ApiError("the envelope's body is missing, or is not an object; put the request there", param="body")
    if url is None:
        url = next((route for name, route in _PLAIN_ROUTES.items() if body.get(name) is not None), "/v1/completions")
    return str(url), body
