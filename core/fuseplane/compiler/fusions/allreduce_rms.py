"""All-reduce, with the residual add if there is one, then RMSNorm, then any quantisation."""

from typing import Any

from fuseplane import ops
from fuseplane.backend import Fusion, Setup, TokenRange


def with_residual_and_quant(
    x: Any, group: Any, residual: Any, weight: Any, eps: Any, round_first: Any, scheme: Any, scale: Any
) -> Any:
    return ops.all_reduce_rms_norm_quant.reference(x, group, residual, weight, eps, round_first, scheme, scale)


def with_quant(x: Any, group: Any, weight: Any, eps: Any, round_first: Any, scheme: Any, scale: Any) -> Any:
    return with_residual_and_quant(x, group, None, weight, eps, round_first, scheme, scale)


def alone(x: Any, group: Any, weight: Any, eps: Any, round_first: Any) -> Any:
    return ops.all_reduce_rms_norm.reference(x, group, None, weight, eps, round_first)


# The longer first. Sequence parallelism rewrites the same sites.
SITES = (with_residual_and_quant, with_quant, ops.all_reduce_rms_norm.reference, alone)


def _after(residual: Any = None, **site: Any) -> Any:
    return (ops.all_reduce_rms_norm_quant if "scheme" in site else ops.all_reduce_rms_norm)(residual=residual, **site)


def _tokens(setup: Setup) -> TokenRange:
    mib = setup.settings.compilation_config.pass_config.fi_allreduce_fusion_max_size_mb
    if mib is None or setup.hidden_size is None:
        return TokenRange()
    return TokenRange(last=int(mib * (1 << 20)) // (setup.hidden_size * setup.dtype.itemsize))


FUSIONS = tuple(Fusion("fuse_allreduce_rms", before, _after, tokens=_tokens) for before in SITES)
