"""Stored tensors that the model does not read. Known extras are passed over, and any other is refused."""

import logging
import re
from collections.abc import Collection

from fuseplane.backend import TensorStore
from fuseplane.errors import CheckpointError

logger = logging.getLogger("fuseplane")
# Buffers that are computed from the config, scales for an FP8 cache, and training libraries' notes.
_DERIVED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias|_extra_state"
    r"|(q|k|v|kv|prob)_(scale|zero_point))$"
)
# Parts that generating text does not run: encoders of other media, multi-token prediction and training heads.
_OTHER_PARTS = re.compile(
    r"(^|[._])(vision|visual|image|audio|vqmodel|multi_modal_projector|mm_projector|mtp|medusa_head|v_head)[._]"
)
_MTP_LAYER = re.compile(r"(.*\.layers\.\d+\.)(eh_proj|enorm|hnorm)\.")  # DeepSeek numbers it after the last layer


def refuse_unused(store: TensorStore, unused: Collection[str]) -> None:
    names = sorted(name for name in unused if not _DERIVED.search(name) and not _adds_nothing(store, name))
    mtp_layers = tuple({match[1] for name in names if (match := _MTP_LAYER.match(name))})
    if unknown := [name for name in names if not (_OTHER_PARTS.search(name) or name.startswith(mtp_layers))]:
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
