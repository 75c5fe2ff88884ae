"""`fuseplane quantize MODEL OUT`: save a quantised copy of a model, rounded for calibration text if there is any."""

from __future__ import annotations

import argparse
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fuseplane.cli.flags import Parser
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError, brief
from fuseplane.log import configure_logging

if TYPE_CHECKING:
    from fuseplane.loading.description import ModelDescription

WINDOW, MOST_TOKENS = 512, 1 << 20
_CHARACTERS_PER_TOKEN = 32  # more than any text has on average; the rest of a file is not read
_ENGINE_FLAGS = ("model", "revision", "download_dir", "trust_remote_code", "platform")


def register(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub name, with 16-bit weights")
    add("out", metavar="OUT", type=Path, help="a folder that does not exist yet, or is empty")
    schemes = ("int4", "int4_mixed", "w4a16", "int8", "fp8")
    add("-q", "--quantization", choices=schemes, default="int4", help="as when a model loads; by default int4")
    add("--calibration", type=Path, metavar="FILE", help="UTF-8 text like that which the model will see; for 4 bits")
    add("--calibration-tokens", type=int, default=8192, metavar="N", help="the most that are used; by default 8192")
    add("--platform", help="whose meaning of int4 to take; by default that of this machine")
    add("--revision", help="of a model on the hub")
    add("--download-dir", help="in place of the hub's cache")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def run(args: argparse.Namespace) -> None:
    settings = EngineSettings(**{name: getattr(args, name) for name in _ENGINE_FLAGS if name in args})
    text = _read_text(args) if "calibration" in args else None
    configure_logging()
    from fuseplane.loading.saving import new_folder

    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that nothing is left behind
    try:
        with new_folder(args.out) as folder:
            summary = _quantize(settings, args.quantization, text, args.calibration_tokens, folder)
    finally:
        signal.signal(signal.SIGTERM, usual)
    print(f"Saved {args.out}: {summary}.")


def _quantize(settings: EngineSettings, name: str, text: str | None, num_tokens: int, folder: Path) -> str:
    from fuseplane.backend import LinearWeight
    from fuseplane.engine.calibration import calibrate, reference_rank
    from fuseplane.loading.description import describe_model
    from fuseplane.loading.quantization import online_format
    from fuseplane.loading.saving import CheckpointWriter
    from fuseplane.loading.sources import projections
    from fuseplane.loading.weights import logging_progress, stored_weights
    from fuseplane.models.config import TransformersConfig
    from fuseplane.plugins import Plugins

    plugins = Plugins()
    model = describe_model(settings, plugins)
    if model.adapter:
        raise CheckpointError(f"{settings.model} is an adapter; quantise its base, or merge it with PEFT first")
    if model.checkpoint_format or model.files.container:
        raise CheckpointError(f"{model.files.name} is quantised already, or is GGUF; give its 16-bit safetensors")
    if model.pooling:
        raise CheckpointError(
            f"{settings.model} gives embeddings or scores, so it cannot be saved; give --quantization when it loads"
        )
    online = online_format(name, model.config, settings, plugins)
    # Other engines, and transformers' models in this one, tie an output layer only to a 16-bit embedding.
    if not online.layer_scheme.is_uint or isinstance(model.config, TransformersConfig):
        online.head_scheme = None
    model = replace(model, checkpoint_format=online)
    windows = [] if text is None else _windows(text, num_tokens, settings, model)
    rank = reference_rank(model, plugins, windows)
    if online.layer_scheme.has_zeros and any(one.num_experts for one in rank.plan.linear_weights):
        online.layer_scheme = replace(online.layer_scheme, has_zeros=False)  # transformers drops those of experts
        rank = reference_rank(model, plugins, windows)
    weights = [one for one in stored_weights(rank.plan.weights) if isinstance(one, LinearWeight)]
    with model.files.unchanged():
        source = rank.open_weights()
        writer = CheckpointWriter(model, weights, folder)
        total = len(writer.missing)
        with logging_progress(lambda: f"{total - len(writer.missing)} of {total} projections are quantised"):
            if windows:
                calibrate(rank, model, source, windows, writer.add)
            for weight in weights:
                for projection, _ in projections(weight):
                    if weight.scheme and projection.name in writer.missing:
                        writer.add(projection, source.quantized(projection, weight, weight.scheme))
            num_bytes = writer.finish()
    # A copy that would not load is never given its name.
    reference_rank(
        describe_model(settings.model_copy(update={"model": str(folder)}), plugins), plugins, []
    ).open_weights()
    calibrated = f", calibrated on {sum(map(len, windows)):,} tokens" if windows else ""
    form = (
        "compressed-tensors" if writer.is_portable else "a format that only Fuseplane loads (w4a16 is for others too)"
    )
    return f"{num_bytes / 2**20:,.0f} MiB of {online.names[0]}{calibrated}, in {form}"


def _read_text(args: argparse.Namespace) -> str:
    if args.quantization in ("int8", "fp8"):
        raise SettingsError(f"{args.quantization} is rounded without calibration; leave out --calibration")
    if not WINDOW <= args.calibration_tokens <= MOST_TOKENS:
        raise SettingsError(f"--calibration-tokens is {args.calibration_tokens}; choose {WINDOW} to {MOST_TOKENS}")
    try:
        with args.calibration.expanduser().open(encoding="utf-8-sig") as file:
            return str(file.read(args.calibration_tokens * _CHARACTERS_PER_TOKEN))
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{args.calibration} cannot be read ({brief(error)}); give a file of UTF-8 text") from None


def _windows(text: str, num_tokens: int, settings: EngineSettings, model: ModelDescription) -> list[list[int]]:
    """Each begins as a prompt does, since a model treats its first token like no other."""
    from fuseplane.text.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(model.files, None, settings.trust_remote_code)
    tokens = tokenizer.encode(text, add_special_tokens=False)[:num_tokens]
    if len(tokens) < WINDOW:
        raise SettingsError(f"the calibration text has {len(tokens)} tokens; give at least {WINDOW}")
    if max(tokens) >= model.config.vocab_size:
        raise SettingsError(f"the calibration text has the token {max(tokens)}, which the model lacks; remove it")
    start = tokenizer.encode("")[:1]
    size = min(WINDOW, model.max_context - 1) - len(start)
    return [start + tokens[first : first + size] for first in range(0, len(tokens), size)]
