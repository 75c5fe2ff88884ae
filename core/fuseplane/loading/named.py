"""A checkpoint's tensors under the names that the model has for them, and those that it does not read."""

import re
from collections.abc import Collection, Mapping

import torch

from fuseplane.backend import Cut, TensorStore
from fuseplane.errors import CheckpointError
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.log import logger
from fuseplane.models.config import USUAL_NAMES, ModuleNames

# Buffers that are computed from the config, scales for an FP8 cache, and training libraries' notes.
_DERIVED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias|_extra_state"
    r"|(q|k|v|kv|prob)_(scale|zero_point)|(prob_|(q|k|v|qkv|q_a|q_b|kv_b)_proj\.)output_scale)$"
)
# Parts that generating text does not run: encoders of other media, multi-token prediction and training heads.
OTHER_PARTS = re.compile(
    r"(^|[._])(vision|visual|image|audio|vqmodel|multi_modal_projector|mm_projector|mtp|medusa_head|v_head)[._]"
)
_MTP_LAYER = re.compile(r"(.*\.layers\.\d+\.)(eh_proj|enorm|hnorm|embed_tokens|shared_head)\.")  # after the last layer
_DOT = r"(?:\\?\.|\[\.\])"  # in a name, or in a pattern for names
_WRAPPED = re.compile(rf"\b(?:model{_DOT})?language_model(?:{_DOT}(lm_head)|{_DOT}model)?\b")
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


def unwrapped(name: str) -> str:
    """A multimodal checkpoint calls its text model `model.language_model`, or `language_model.model`."""
    return _WRAPPED.sub(lambda match: match[1] or "model", name) if "language_model" in name else name


def decoder_name(stored: str, names: ModuleNames) -> str:
    """As in transformers, a name may have one `model.` too few, as a bare decoder is saved, or one too many.

    Whatever a family is published with, transformers' own state dict says `model` and `mlp`.
    """
    name = unwrapped(stored).replace(".mlp.", f".{names.mlp}.")
    if stored.startswith("language_model.model.blocks."):  # as transformers saves Kimi K2.5
        name = name.replace(".blocks.", ".layers.", 1)
    if name.startswith(("model.model.", "model.lm_head.")):
        name = name.removeprefix("model.")
    elif name.startswith(("layers.", "embed_tokens.", "norm.")):
        name = f"model.{name}"
    return names.model + name.removeprefix("model") if name.startswith("model.") else name


def decoder_places(checkpoint: Checkpoint, names: ModuleNames = USUAL_NAMES) -> dict[str, str]:
    places = {name: name for name in checkpoint.names()}
    for stored in checkpoint.names():
        if (name := decoder_name(stored, names)) not in places:
            places[name] = places.pop(stored)
    return places


def has_own_head(checkpoint: Checkpoint, names: ModuleNames = USUAL_NAMES) -> bool:
    """Whether an output layer is stored beside the embedding, and is no copy of it. transformers then unties them."""
    places = decoder_places(checkpoint, names)
    head, table = (
        {name.removeprefix(module): stored for name, stored in places.items() if name.startswith(module)}
        for module in ("lm_head.", f"{names.table}.")
    )
    if not head or not table:
        return False
    return head.keys() != table.keys() or not all(_are_equal(checkpoint, head[kind], table[kind]) for kind in head)


def decoder_store(checkpoint: Checkpoint, is_tied: bool, names: ModuleNames = USUAL_NAMES) -> NamedStore:
    """`is_tied` says that the output layer is the embedding, which may be stored under either name or both."""
    places = decoder_places(checkpoint, names)
    for name in [name for name in places if is_tied and name.startswith("lm_head.")]:
        places.setdefault(name.replace("lm_head", names.table), places.pop(name))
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


def refuse_unused(store: TensorStore, unused: Collection[str]) -> None:
    """Known extras are passed over, and any other is refused."""
    names = sorted(name for name in unused if not _DERIVED.search(name))
    names = [name for name in names if OTHER_PARTS.search(name) or not _adds_nothing(store, name)]
    mtp_layers = tuple({match[1] for name in names if (match := _MTP_LAYER.match(name))})
    if unknown := [name for name in names if not (OTHER_PARTS.search(name) or name.startswith(mtp_layers))]:
        raise CheckpointError(
            f"{store.name} holds {_listed(unknown)}, which the model in its config.json does not use; "
            "check that config.json matches the weights, or remove what is left over"
        )
    if names:
        logger.info("not loaded, since generating text does not use them: %s", _listed(names))


def _adds_nothing(store: TensorStore, name: str) -> bool:
    """AutoGPTQ gives every layer a bias of zeros, and transformers saves absent shared experts as empty tensors."""
    found = store.describe(name)
    return found is not None and (0 in found[0] or (name.endswith(".bias") and not store.read(name).any()))


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
