"""Rounding with error feedback, as in GPTQ: the weights of later inputs make up for the errors of earlier ones.

With H = X'X = V V' and V upper triangular, the error of the outputs is |E V|^2 for an error E of the weights.
Column j of E V involves only the columns of E up to j, so each column is rounded to whatever makes that smallest.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import LinearTensors, WeightScheme
from fuseplane.loading.online import column_energies
from fuseplane.loading.rounding import packed_codes

_BLOCK = 64  # inputs whose feedback from all earlier blocks is one matmul
_ROWS_AT_ONCE = 1024


class ErrorFeedback:
    """For the projections of one input, of which `x` is a sample."""

    def __init__(self, x: Tensor) -> None:
        count, width = x.shape
        sizes = torch.stack([rows.float().square().sum(0) for rows in x.split(_ROWS_AT_ONCE)]).sum(0)
        self._order = sizes.argsort(descending=True, stable=True)  # the largest first, while many can make up for them
        backwards, products = self._order.flip(0), torch.zeros(width, width, dtype=torch.float32)
        for rows in x.split(_ROWS_AT_ONCE):
            reordered = rows[:, backwards].float()
            products.addmm_(reordered.T, reordered)
        # The smaller the sample, the less its correlations are trusted, and its sizes too.
        typical = sizes.median().maximum(sizes.mean() / 1000).clamp(min=1e-20)
        products.diagonal().mul_(1.01 + width / count / 4).add_(typical * (0.01 + 16 / count))
        upper = torch.linalg.cholesky(products).flip(0, 1)
        self._importance = upper.diagonal().square()[self._order.argsort()]  # of an error that nothing makes up for
        self._shares = upper.div_(upper.diagonal().clone())

    def column_scales(self, dense: Tensor) -> Tensor:
        """Those with the least expected error, if a group's step follows the size of its scaled weights."""
        ratios = column_energies(dense).clamp(min=1e-4) / self._importance
        return (ratios / ratios.median()).pow_(0.25).clamp_(1 / 32, 4)

    def improve(self, dense: Tensor, nearest: LinearTensors, scheme: WeightScheme) -> LinearTensors:
        """`nearest` with other codes, and the same scales."""
        levels = torch.tensor(scheme.levels, dtype=torch.float32)
        middles = (levels[1:] + levels[:-1]) / 2

        def with_codes(codes: Tensor) -> LinearTensors:
            fields: dict[str, Any] = packed_codes(codes, scheme)
            return replace(nearest, **fields)

        def value_of(code: int) -> Tensor:
            """[inputs in their order, rows], like all that follows."""
            same = with_codes(torch.full(dense.shape, code, dtype=torch.uint8))
            return ops.dequantize_weight(same, scheme).T[self._order].contiguous()

        origins = value_of(0)
        steps = value_of(1).sub_(origins).div_(levels[1] - levels[0])
        origins.sub_(steps, alpha=scheme.levels[0])
        errors = origins.neg_().add_(dense.T[self._order])  # each row is a weight until it has been rounded
        codes = torch.empty(errors.shape, dtype=torch.uint8)
        for start in range(0, len(errors), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = torch.addmm(errors[block], self._shares[:start, block].T, errors[:start])
            for index, target in enumerate(targets, start):
                target.addmv_(errors[start:index].T, self._shares[start:index, index]).div_(steps[index])
                codes[index] = code = torch.bucketize(target, middles)
                errors[index].addcmul_(levels[code], steps[index], value=-1)
        return with_codes(codes[self._order.argsort()].T.contiguous())
