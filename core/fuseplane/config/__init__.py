"""Settings, as pydantic models. The command line's flags are made from them."""

from fuseplane.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode, KernelConfig, PassConfig
from fuseplane.config.engine import EngineSettings
from fuseplane.config.pooler import PoolerConfig

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "EngineSettings",
    "KernelConfig",
    "PassConfig",
    "PoolerConfig",
]
