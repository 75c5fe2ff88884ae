"""The built-in checkpoint formats, as a plugin. Every start loads it, so it imports no reader until it is asked."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fuseplane.backend import CheckpointError, CheckpointFormat, Container, hookimpl
from fuseplane.config.base import describe
from fuseplane.loading.formats.base import ConfiguredFormat


def built_in_formats() -> tuple[type[ConfiguredFormat], ...]:
    from fuseplane.loading.formats.awq import AwqFormat
    from fuseplane.loading.formats.compressed_tensors import CompressedTensorsFormat
    from fuseplane.loading.formats.fp8 import Fp8Format
    from fuseplane.loading.formats.gptq import GptqFormat
    from fuseplane.loading.formats.mixed import MixedFormat
    from fuseplane.loading.formats.modelopt import ModelOptFormat
    from fuseplane.loading.formats.mxfp4 import Mxfp4Format
    from fuseplane.loading.formats.quark import QuarkFormat

    others = AwqFormat, CompressedTensorsFormat, Fp8Format, GptqFormat, ModelOptFormat, Mxfp4Format, QuarkFormat
    return *others, MixedFormat


@hookimpl
def fuseplane_checkpoint_format(method: str, config: Mapping[str, Any]) -> CheckpointFormat | None:
    for reader in built_in_formats():
        if method in reader.names:
            try:
                return reader(reader.config_type.model_validate(config))
            except ValidationError as error:
                raise CheckpointError(describe(error, reader.config_type)) from None
    return None


@hookimpl
def fuseplane_container(path: Path, find: Callable[[str], Path | None]) -> Container | None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF" and path.suffix != ".gguf":
            return None
    from fuseplane.loading.gguf.container import GgufContainer

    return GgufContainer(path, find)
