"""Fuseplane: an LLM inference engine in which hardware is a plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuseplane.collector import paused_collector
from fuseplane.version import __version__ as __version__

if TYPE_CHECKING:
    from fuseplane.async_llm import AsyncLLM as AsyncLLM
    from fuseplane.config.pooler import PoolingParams as PoolingParams
    from fuseplane.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from fuseplane.engine_args import EngineArgs as EngineArgs
    from fuseplane.errors import FuseplaneError as FuseplaneError
    from fuseplane.inputs import LoRARequest as LoRARequest
    from fuseplane.inputs import TextPrompt as TextPrompt
    from fuseplane.inputs import TokensPrompt as TokensPrompt
    from fuseplane.llm import LLM as LLM
    from fuseplane.outputs import CompletionOutput as CompletionOutput
    from fuseplane.outputs import PoolingRequestOutput as PoolingRequestOutput
    from fuseplane.outputs import RequestOutput as RequestOutput
    from fuseplane.outputs import RequestOutputKind as RequestOutputKind
    from fuseplane.sampling_params import BeamSearchParams as BeamSearchParams
    from fuseplane.sampling_params import SamplingParams as SamplingParams
    from fuseplane.sampling_params import StructuredOutputsParams as StructuredOutputsParams

# Imported on first use, so that `import fuseplane` and `fuseplane --help` stay quick.
_MODULES = {
    "AsyncEngineArgs": "engine_args",
    "AsyncLLM": "async_llm",
    "BeamSearchParams": "sampling_params",
    "CompletionOutput": "outputs",
    "EngineArgs": "engine_args",
    "FuseplaneError": "errors",
    "LLM": "llm",
    "LoRARequest": "inputs",
    "PoolingParams": "config.pooler",
    "PoolingRequestOutput": "outputs",
    "RequestOutput": "outputs",
    "RequestOutputKind": "outputs",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fuseplane' has no attribute {name!r}")
    with paused_collector():
        return getattr(import_module(f"fuseplane.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
