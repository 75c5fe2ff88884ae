"""A GGUF file, seen as the model that it was converted from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fuseplane.backend import CheckpointFormat, Container, Cut, LinearTensors, Projection, TensorStore, WeightScheme
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.gguf import blocks
from fuseplane.loading.gguf.config import read_config
from fuseplane.loading.gguf.header import read_header
from fuseplane.loading.gguf.views import Expansion, View, original_tensors
from fuseplane.loading.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


class GgufContainer(Container):
    def __init__(self, path: Path, find: Callable[[str], Path | None]) -> None:
        header = read_header(path, find)
        self.name, self.paths, self._metadata = str(path), header.paths, header.metadata
        self._vocabulary = Vocabulary(self.name, header.metadata)
        known = (*blocks.FLOATS, *blocks.TYPES)
        for stored in header.tensors.values():
            if stored.type.name not in known:
                raise CheckpointError(
                    f"{stored.name} in {stored.path} has the type {stored.type.name}, which is not supported; "
                    f"choose a file that has only {', '.join(known)}"
                )
            if stored.type.name in blocks.TYPES and (len(stored.shape) == 1 or stored.name.endswith(".bias")):
                raise CheckpointError(f"{stored.name} in {stored.path} is quantised, and no matrix; convert it again")
        types = {stored.type.name for stored in header.tensors.values()}
        with _faults_of(self.name):
            # llama.cpp's activations are float32, and some models overflow float16, whatever their weights' type.
            self._config = read_config(header) | {"dtype": "float32" if types == {"F32"} else "bfloat16"}
            self._views = original_tensors(header, self._config)
        if types & blocks.TYPES.keys():
            self.checkpoint_format = GgufFormat(self._views)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        with _faults_of(self.name):
            if filename == "generation_config.json":
                given = {name: self._metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
                return given | {"eos_token_id": self._vocabulary.end_ids()}
            if filename == "tokenizer_config.json":
                return self._vocabulary.settings()
        return self._config if filename == "config.json" else None

    def tokenizer(self) -> Any:
        with _faults_of(self.name):
            return self._vocabulary.tokenizer()

    def names(self) -> list[str]:
        return list(self._views)

    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        """`read` dequantises, for the few weights that a model never takes quantised, such as a router's."""
        if (view := self._views.get(name)) is None:
            return None
        kind = view.stored.type.name
        return view.shape, kind if kind in blocks.FLOATS and isinstance(view, View) and not view.change else "F32"

    def read(self, name: str) -> torch.Tensor:
        return self._views[name].values()

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        if isinstance(view := self._views[name], View) and not (cut.columns or cut.later_rows):
            return view.rows(cut.rows).values()
        return super().read_part(name, cut)


class GgufFormat(CheckpointFormat):
    """Each tensor has a type of its own."""

    names = ("gguf",)

    def __init__(self, views: Mapping[str, View | Expansion]) -> None:
        self._views = {name: view for name, view in views.items() if isinstance(view, View)}

    def scheme(self, projection: Projection) -> WeightScheme | None:
        view = self._views.get(f"{projection.name}.weight")
        return blocks.scheme_of(view.stored.type.name, view.head_size) if view else None

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        store.check(f"{projection.name}.weight", (projection.width, projection.in_features))

    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors:
        view = self._views[f"{projection.name}.weight"]
        tensors = blocks.unpack(view.stored.type.name, view.data(), view.heads, scheme)
        for factors in (tensors.scales, tensors.offsets):
            if factors is not None and not (
                factors.sum().isfinite() if factors.is_floating_point() else factors.max() < 255
            ):
                raise CheckpointError(
                    f"{view.stored.name} in {view.stored.path} has a scale that is not finite; download it again"
                )
        return tensors

    def allows_unchecked(self, kind: str) -> bool:
        return False


@contextmanager
def _faults_of(name: str) -> Iterator[None]:
    """Metadata may have any type and any value, and the tokenizers library raises plain `Exception`s."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else brief(error)
        raise CheckpointError(f"{name} has damaged metadata ({cause}); download or convert it again") from None
