"""`fuseplane run-batch`: answer a file of requests, and resume after an interruption."""

from __future__ import annotations

import argparse
import sys
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from fuseplane.cli.flags import Commands, add_command, read_settings
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.serving.settings import NameSettings

if TYPE_CHECKING:
    from fuseplane.serving.batch_input import BatchInput
    from fuseplane.serving.batch_output import BatchOutput

_SOME_FAILED = 3
# The settings that make another job. Those that change only speed or memory may differ when a job resumes.
_JOB_SETTINGS = (
    *("model", "revision", "tokenizer", "skip_tokenizer_init", "chat_template", "dtype", "quantization"),
    *("load_format", "kv_cache_dtype", "max_model_len", "hf_overrides", "generation_config", "seed"),
)


class BatchSettings(NameSettings):
    input_file: Path = Field(description="requests, as JSON lines or a JSON array")
    output_file: Path = Field(description="gets one row for each request; an unfinished one is resumed")


def register(commands: Commands) -> None:
    parser = add_command(commands, "run-batch", "answer a file of requests", {"batch": BatchSettings})
    for flag, name in (("-i", "input_file"), ("-o", "output_file")):
        parser.add_argument(flag, dest=name, metavar="FILE", help=f"short for --{name.replace('_', '-')}")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fuseplane.serving.batch_input import BatchInput
    from fuseplane.serving.batch_output import BatchOutput, Job

    own, engine = read_settings(args, BatchSettings, EngineSettings)
    options = BatchSettings(**own)
    source, target = options.input_file.expanduser(), options.output_file.expanduser()
    if source.is_file() and target.is_file() and source.samefile(target):
        raise SettingsError(f"{target} is the input file; name another file for the output")
    model = _model_digest(engine, options.served_model_name)
    with BatchInput(source) as requests, BatchOutput(target, Job(requests.digest, model)) as output:
        if output.num_rows:
            print(f"{target} already has {output.num_rows} of {requests.count} rows", file=sys.stderr)
        if output.num_rows < requests.count:
            _answer(requests, output, engine, options.served_model_name)
    failures = f"{output.num_failed} failed, and their rows have an error" if output.num_failed else "none failed"
    print(f"{target} has all {output.num_rows} rows; {failures}", file=sys.stderr)
    return _SOME_FAILED if output.num_failed else 0


def _model_digest(engine: dict[str, Any], names: list[str]) -> str:
    settings = EngineSettings(**engine)
    values = {name: getattr(settings, name) for name in _JOB_SETTINGS}
    if Path(settings.model).is_dir():
        values["model"] = str(Path(settings.model).resolve())
    return blake2b(repr((values, names)).encode(), digest_size=4).hexdigest()


def _answer(requests: BatchInput, output: BatchOutput, engine: dict[str, Any], names: list[str]) -> None:
    import asyncio

    from tqdm import tqdm

    from fuseplane.serving.api import Api
    from fuseplane.serving.async_llm import AsyncLLM
    from fuseplane.serving.batch import BatchRun

    def count_row() -> None:
        bar.set_postfix_str(f"{output.num_failed} failed", refresh=False)
        bar.update()

    interval = 0.2 if sys.stderr.isatty() else 10
    with (
        AsyncLLM(**engine) as llm,
        tqdm(total=requests.count, initial=output.num_rows, desc="Requests", mininterval=interval, miniters=1) as bar,
    ):
        api = Api(llm, names)
        # Twice a step's worth, so that the next requests are ready when places come free.
        asyncio.run(BatchRun(api, output, 2 * api.thread.engine.settings.max_num_seqs, count_row).run(requests))
