"""The LoRA adapters that requests may name as their model."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fuseplane.errors import RequestError, suggest
from fuseplane.frontend.input_processor import InputProcessor
from fuseplane.serving.bodies import validate
from fuseplane.serving.errors import ApiError, as_api_errors
from fuseplane.serving.protocol import LoadLoraRequest, UnloadLoraRequest

if TYPE_CHECKING:
    from fuseplane.frontend.lora import LoadedLora


class Adapters:
    """A request keeps the adapter that its name had when it arrived, so no change here reaches it."""

    def __init__(self, inputs: InputProcessor, base_names: Sequence[str], modules: Sequence[str]) -> None:
        self._loras, self._base_names = inputs.loras, base_names
        self._changing = asyncio.Lock()
        self.loaded: dict[str, LoadedLora] = {}  # other threads read it, so it is replaced and never changed
        for name, _, path in (module.partition("=") for module in modules):
            self.loaded = self.loaded | {name: self._read(name, path, may_replace=False)}

    def named(self, name: str | None) -> "LoadedLora | None":
        """None for the base model."""
        loaded = self.loaded
        if name and name not in loaded and name not in self._base_names:
            remedy = suggest(name[:256], [*self._base_names, *loaded], f"use {self._base_names[0]}")
            message = f"the model {name!r:.80} does not exist; {remedy}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return loaded.get(name or "")

    async def load(self, given: Any) -> str:
        body = validate(LoadLoraRequest, given)
        async with self._changing:
            with as_api_errors():
                adapter = await asyncio.to_thread(self._read, body.lora_name, body.lora_path, body.load_inplace)
            self.loaded = self.loaded | {body.lora_name: adapter}
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    async def unload(self, given: Any) -> str:
        name = validate(UnloadLoraRequest, given).lora_name
        if name not in self.loaded:
            raise ApiError(f"no adapter is called {name!r:.80}; /v1/models lists them", 404, param="lora_name")
        self.loaded = {other: adapter for other, adapter in self.loaded.items() if other != name}
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _read(self, name: str, path: str, may_replace: bool) -> "LoadedLora":
        if self._loras is None:
            raise RequestError("this server takes no adapters; start it with --enable-lora")
        if name in self._base_names:
            raise RequestError(f"{name!r:.80} is a name of the base model; give the adapter another")
        if name in self.loaded and not may_replace:
            raise RequestError(f"an adapter is already called {name!r:.80}; choose another name, or send load_inplace")
        return self._loras.load(name, path)
