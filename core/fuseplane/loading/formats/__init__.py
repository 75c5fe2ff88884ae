"""The quantised checkpoint formats, recognised from a model's own configuration."""

from collections.abc import Mapping
from typing import Any

from fuseplane.backend import CheckpointFormat
from fuseplane.errors import CheckpointError
from fuseplane.loading.files import ModelFiles


def find_format(files: ModelFiles, config: Mapping[str, Any]) -> CheckpointFormat | None:
    """None for a checkpoint that is not quantised."""
    if config.get("quantization_config"):
        raise CheckpointError(f"{files.name} is quantised, which this version cannot load; use its 16-bit checkpoint")
    return None
