"""A checkpoint's tensors under the names that the model has for them."""

from collections.abc import Collection, Mapping

import torch

from fuseplane.backend import Cut, TensorStore
from fuseplane.loading.checkpoint import Checkpoint

_COMPARED_VALUES = 1 << 24  # at a time


class NamedStore(TensorStore):
    """Notes which tensors are never asked for. `places` gives the stored name for each of the model's."""

    def __init__(self, inner: TensorStore, places: Mapping[str, str], unused: Collection[str]) -> None:
        self.name = inner.name
        self.unused = set(unused)
        self._inner = inner
        self._places = places
        self._names = {stored: name for name, stored in places.items()}  # a plugin's model may ask by the stored name

    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        self.unused -= {name, self._names.get(name)}
        return self._inner.describe(self._places.get(name, name))

    def read(self, name: str) -> torch.Tensor:
        return self._inner.read(self._places.get(name, name))

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        return self._inner.read_part(self._places.get(name, name), cut)


def decoder_places(checkpoint: Checkpoint) -> dict[str, str]:
    """As in transformers, a name may have one `model.` too few, as a bare decoder is saved, or one too many."""
    places = {name: name for name in checkpoint.names()}
    for stored in checkpoint.names():
        if stored.startswith(("model.model.", "model.lm_head.")):
            name = stored.removeprefix("model.")
        elif stored.startswith(("layers.", "embed_tokens.", "norm.")):
            name = f"model.{stored}"
        else:
            continue
        if name not in places:
            places[name] = places.pop(stored)
    return places


def has_own_head(checkpoint: Checkpoint) -> bool:
    """Whether an output layer is stored beside the embedding, and is no copy of it. transformers then unties them."""
    places = decoder_places(checkpoint)
    head, table = (
        {name.removeprefix(module): stored for name, stored in places.items() if name.startswith(module)}
        for module in ("lm_head.", "model.embed_tokens.")
    )
    if not head or not table:
        return False
    return head.keys() != table.keys() or not all(_are_equal(checkpoint, head[kind], table[kind]) for kind in head)


def decoder_store(checkpoint: Checkpoint, is_tied: bool) -> NamedStore:
    """`is_tied` says that the output layer is the embedding, which may be stored under either name or both."""
    places = decoder_places(checkpoint)
    for name in [name for name in places if is_tied and name.startswith("lm_head.")]:
        places.setdefault(name.replace("lm_head", "model.embed_tokens"), places.pop(name))
    return NamedStore(checkpoint, places, [name for name in places if not (is_tied and "lm_head." in places[name])])


def _are_equal(store: TensorStore, first: str, second: str) -> bool:
    found = store.describe(first)
    if found is None or found != store.describe(second):
        return False
    shape = found[0]
    if len(shape) != 2:
        return store.read(first).float().equal(store.read(second).float())
    step = max(1, _COMPARED_VALUES // max(shape[1], 1))
    cuts = (Cut(shape, range(row, min(row + step, shape[0]))) for row in range(0, shape[0], step))
    return all(
        store.read_part(first, cut).view(torch.uint8).equal(store.read_part(second, cut).view(torch.uint8))
        for cut in cuts
    )
