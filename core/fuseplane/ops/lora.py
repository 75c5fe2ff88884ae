"""Adding each row's own LoRA adapter to the result of a projection or an embedding."""

import torch
from torch import Tensor

from fuseplane.ops.define import op


@op(shape=lambda y, **_: y)
def lora(
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    a: Tensor,
    b: Tensor,
    ranks: Tensor,
    widths: tuple[int, ...],
    first_id: int | None = None,
) -> Tensor:
    """`y + x @ A.T @ B.T`, for each of the projections whose `widths` lie side by side in `y`.

    `slots` has each row's adapter, or -1. `a` is [slots, projections, max rank, inputs], `b` is [slots, max rank,
    outputs], and `ranks` says how many of their rows are in use for each slot and projection. Their values change
    between steps, at the same addresses. `x @ A.T` is rounded to their type.

    With `first_id`, `x` has token ids, each of which picks column `id - first_id` of A, or none if it is outside.
    """
    total, unused = y.float(), torch.arange(a.shape[2], device=a.device) >= ranks[:, :, None]
    for slot in range(len(a)):
        if first_id is None:
            low = (x.float() @ a[slot].float().mT).to(a.dtype)
        else:
            own = (x - first_id).clamp(0, a.shape[3] - 1)
            low = a[slot].index_select(2, own).mT.masked_fill((own != x - first_id)[:, None], 0)
        parts = zip(low.masked_fill(unused[slot, :, None], 0), b[slot].split(list(widths), dim=1), strict=True)
        change = torch.cat([rows.float() @ up.float() for rows, up in parts], dim=1)
        total = torch.where((slots == slot)[:, None], total + change, total)
    return total.to(y.dtype)
