"""The RMSNorms of MLA's Q latent and KV latent, which are the first two parts of one projection."""

from collections.abc import Callable
from typing import Any

from fuseplane import ops
from fuseplane.backend import Fusion
from fuseplane.backend.fusion import Parameters


def _plain(norms: Callable[..., Any]) -> Callable[..., Any]:
    def form(x: Any, widths: Any, query_weight: Any, key_weight: Any, query_eps: Any, key_eps: Any, rounds: Any) -> Any:
        parts = ops.split(x, widths)
        return norms(parts[0], parts[1], query_weight, key_weight, query_eps, key_eps, rounds)

    return form


def _quantised(norms: Callable[..., Any]) -> Callable[..., Any]:
    def form(
        x: Any, widths: Any, query_weight: Any, key_weight: Any, query_eps: Any, key_eps: Any, rounds: Any, scheme: Any
    ) -> Any:
        parts = ops.split(x, widths)
        return norms(parts[0], parts[1], query_weight, key_weight, query_eps, key_eps, rounds, scheme)

    return form


def _after_norm_quant(
    query: Any, key: Any, query_weight: Any, key_weight: Any, query_eps: Any, key_eps: Any, rounds: Any, scheme: Any
) -> Any:
    codes, scales = ops.rms_norm_quant(query, query_weight, query_eps, rounds, scheme, None)
    return codes, scales, ops.rms_norm(key, key_weight, key_eps, rounds)


def _are_latents(site: Parameters) -> bool:
    """Norms of each head, such as Qwen3's, follow a split too."""
    return bool(site["query_weight"].shape + site["key_weight"].shape == site["widths"][:2])


def _is_per_token(site: Parameters) -> bool:
    return _are_latents(site) and site["scheme"].variant == "fp8_token"


FLAG = "fuse_mla_dual_rms_norm"
FUSIONS = (
    *(
        Fusion(
            FLAG, _quantised(norms), _quantised(ops.dual_rms_norm_quant), is_site=_is_per_token, variant=lambda _: "16"
        )
        for norms in (_after_norm_quant, ops.dual_rms_norm_quant.reference)
    ),
    Fusion(FLAG, _plain(ops.dual_rms_norm.reference), _plain(ops.dual_rms_norm), is_site=_are_latents),
)
