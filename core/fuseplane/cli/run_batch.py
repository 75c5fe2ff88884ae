"""`fuseplane run-batch`: answer a file of requests, and resume after an interruption."""

import argparse
import sys
from pathlib import Path
from typing import Any

from pydantic import Field

from fuseplane.cli.flags import Parser, add_settings, read_settings
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.serving.settings import ApiSettings

_SOME_FAILED = 3


class BatchSettings(ApiSettings):
    input_file: Path = Field(description="requests, as JSON lines or a JSON array")
    output_file: Path = Field(description="gets one row for each request; an unfinished one is resumed")


def register(parser: Parser) -> None:
    add_settings(parser, {"batch": BatchSettings, "engine": EngineSettings})
    for flag, name in (("-i", "input_file"), ("-o", "output_file")):
        parser.add_argument(flag, dest=name, metavar="FILE", help=f"short for --{name.replace('_', '-')}")


def run(args: argparse.Namespace) -> int:
    from fuseplane.loading.files import open_model
    from fuseplane.serving.batch_input import BatchInput
    from fuseplane.serving.batch_job import files_digest, settings_digest
    from fuseplane.serving.batch_output import BatchOutput, Job

    own, engine = read_settings(args, BatchSettings, EngineSettings)
    options, settings = BatchSettings(**own), EngineSettings(**engine)
    source, target = options.input_file.expanduser(), options.output_file.expanduser()
    if source.is_file() and target.is_file() and source.samefile(target):
        raise SettingsError(f"{target} is the input file; name another file for the output")
    with BatchInput(source) as requests:
        model = open_model(settings.model, settings.revision, settings.download_dir)
        tokenizer = open_model(settings.tokenizer, None, settings.download_dir) if settings.tokenizer else model
        files = files_digest(settings, model, tokenizer, options.lora_modules)
        digests = settings_digest(settings, options.served_model_name), files
        with BatchOutput(target, Job(requests.digest, *digests)) as output:
            if output.num_rows:
                print(f"{target} already has {output.num_rows} of {requests.count} rows", file=sys.stderr)
            if output.num_rows < requests.count:
                from fuseplane.async_llm import AsyncLLM
                from fuseplane.serving.batch import answer_batch

                # With max_model_len=auto, the cache's size would decide where an answer ends.
                pinned: dict[str, Any] = {"revision": model.revision, "max_model_len": settings.max_model_len}
                with model.unchanged(), tokenizer.unchanged():
                    llm = AsyncLLM(**engine | pinned)
                with llm:
                    answer_batch(llm, options, requests, output)
    failures = f"{output.num_failed} failed, and their rows have an error" if output.num_failed else "none failed"
    print(f"{target} has all {output.num_rows} rows; {failures}", file=sys.stderr)
    return _SOME_FAILED if output.num_failed else 0
