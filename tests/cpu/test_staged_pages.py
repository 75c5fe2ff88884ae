"""Attention on the pages that are rewritten before they are read (FP8 and latent), and with a soft cap."""

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import AttentionLayer, CacheSpec
from fuseplane.reference.attention import REFERENCE_ATTENTION
from support.cache import make_step
from support.native import activations, assert_rounding_apart

LATENT = {"num_heads": 5, "num_kv_heads": 1, "head_size": 52, "latent_size": 40}
CASES = {
    "fp8": ({"num_heads": 4, "num_kv_heads": 2, "head_size": 22}, True, 16),
    "fp8 in blocks of 8": ({"num_heads": 2, "num_kv_heads": 1, "head_size": 6}, True, 8),
    "latent": (LATENT, False, 32),
    "latent in blocks of 8": (LATENT, False, 8),
    "latent fp8": (LATENT | {"num_heads": 100}, True, 16),
    "soft cap": ({"num_heads": 2, "num_kv_heads": 2, "head_size": 16, "softcap": 1.5}, False, 16),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_reference(kernels, dtype, case):
    shape, fp8, block_size = CASES[case]
    layer = AttentionLayer(index=0, scale=0.2, **shape)
    spec = CacheSpec((layer,), dtype, block_size, 512, 4, 512, fp8)
    tables = torch.randperm(3 * 40, dtype=torch.int32).view(3, 40)
    caches = kernels.cache(spec), REFERENCE_ATTENTION.load(spec, kernels.runtime)
    for cache in caches:
        cache.scales = [(0.005, 3.0) if fp8 else (1.0, 1.0)]  # the first clamps, and the second makes subnormals
        cache.allocate(tables.numel(), 0)
        cache.blocks.view(torch.uint8).fill_(0xFF)
    for spans, attends in ([(0, 270), (0, 4), (0, 0)], False), ([(270, 271), (4, 13), (0, 1)], True):
        step = make_step(tables, spans, block_size)
        key, value = (activations(step.num_tokens, layer.num_kv_heads * layer.head_size, dtype) for _ in range(2))
        for cache in caches:
            cache.plan(step)
            ops.write_kv(key, None if layer.latent_size else value, cache, layer)
        if attends:
            query = activations(step.num_tokens, layer.num_heads * layer.head_size, dtype)
            assert_rounding_apart(*(cache.attend(layer, query, None) for cache in caches))


def test_splitting_and_joining_heads(kernels, dtype):
    x = activations(7, 3 * 11, dtype)
    first, second = kernels.run(ops.split_heads, x=x, sizes=(8, 3))
    assert all(map(torch.equal, (first, second), ops.split_heads(x, (8, 3))))
    assert torch.equal(kernels.run(ops.concat, x=first, y=second, num_heads=3), x)
    assert torch.equal(kernels.run(ops.concat, x=first, y=x), torch.cat((first, x), dim=1))
