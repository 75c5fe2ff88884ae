"""Settings, as pydantic models. The command line's flags are made from them."""

from fuseplane.config.engine import EngineSettings

__all__ = ["EngineSettings"]
