"""Our kernels for one architecture, found through the hooks, on tensors that are not on a GPU."""

from dataclasses import replace

import torch

from fuseplane import ops
from fuseplane.backend import (
    AttentionLayer,
    CacheSpec,
    HeadWeight,
    LinearTensors,
    LinearWeight,
    QuantScheme,
    Sampling,
    Step,
    TokenMasks,
)
from fuseplane.plugins import Plugins
from fuseplane.testing.linear import random_parts
from fuseplane_gpu import triton_defaults
from fuseplane_gpu.runtime import GpuRuntime
from support.native import Kernels, assert_rounding_apart

ARCHITECTURES = ("sm80", "sm89", "sm90", "sm100", "gfx942", "gfx950")
_PLUGINS = Plugins()


class Gpu(Kernels):
    """It has no vendor's library. `used` gains the kernel's name, the variant and the device for each op run."""

    def __init__(self, architecture, torch_device, used):
        (device,) = _PLUGINS.devices(f"{'rocm' if 'gfx' in architecture else 'cuda'}_{architecture}")
        self._plugins = _PLUGINS
        self.device = replace(device, torch_device=torch_device, libraries=frozenset())
        self.runtime = GpuRuntime(self.device)
        self.runtime.pins_memory = False
        self._packed = {}
        self._attention_backend = "TRITON_ATTN"
        self._used = used

    def scheme(self, variant, group_size=128, **more):
        if variant == "nvfp4":
            return QuantScheme("nvfp4", "group", 16)
        element, granularity = variant.split("_")
        fnuz = element == "fp8" and self.device.fp8 == "e4m3fnuz"
        return QuantScheme(element, granularity, group_size if granularity == "group" else None, fnuz=fnuz, **more)

    def static_scale(self, scheme, value):
        return torch.tensor([value], device=self.device.torch_device) if scheme.has_static_scale else None

    def linear_for(self, spec):
        """The kernel that a plan would choose. Without a library, only of those that all GPUs share."""
        found = self._plugins.collect("fuseplane_linear_kernels", self.device)
        found = found if self.device.libraries else triton_defaults.linear_kernels(self.device)
        found = [one for one in found if one.serves_experts or not spec.num_experts]
        found = [one for one in found if one.serves_embeddings or spec.role != "embedding"]
        return max((one for one in found if not one.declines(spec)), key=lambda one: one.priority, default=None)

    def _describe(self, name, arg):
        if not (isinstance(arg, torch.Tensor) and arg.dim() == 3):
            return super()._describe(name, arg)
        heads, size, depth = arg.shape
        return HeadWeight(LinearWeight((name,), (heads * size,), depth, arg.dtype), heads, 0, size, transposed=False)

    def _best(self, hook, subject, op=None):
        kernel = self.linear_for(subject) if "linear" in hook else super()._best(hook, subject, op)
        if op:
            scheme = subject.args.get("scheme")
            self._used.append((kernel.name, scheme.variant if scheme else "16", self.device))
        return kernel


def layer_of(num_heads, num_kv_heads, head_size, index=0, **more):
    return AttentionLayer(index, num_heads, num_kv_heads, head_size, head_size**-0.5, **more)


def spec_of(layers, dtype, block_size=16, max_seqs=8, max_context=256, fp8=False):
    return CacheSpec(tuple(layers), dtype, block_size, 2048, max_seqs, max_context, fp8)


def step_of(spec, chunks, tables, device="cpu"):
    """`chunks` has each sequence's first and last position + 1. What the step does not use holds wild values."""
    size = spec.block_size

    def filled(values, length):
        return torch.tensor(values + [2**30] * (length - len(values)), dtype=torch.int32).to(device)

    places = [(table, position) for table, chunk in zip(tables, chunks, strict=False) for position in range(*chunk)]
    slots = [table[position // size] * size + position % size for table, position in places]
    starts = [sum(end - first for first, end in chunks[:count]) for count in range(len(chunks) + 1)]
    width = -(-spec.max_context // size)
    return Step(
        token_ids=None,
        positions=filled([position for _, position in places], spec.max_tokens),
        slots=torch.tensor(slots + [-1] * (spec.max_tokens - len(slots)), dtype=torch.int32).to(device),
        query_starts=filled(starts, spec.max_seqs + 1),
        context_lens=filled([end for _, end in chunks], spec.max_seqs),
        block_tables=torch.stack([filled(table, width) for table in (tables + [[]] * spec.max_seqs)[: spec.max_seqs]]),
        logit_rows=None,
        sampling=None,
        num_tokens=len(slots),
        num_seqs=len(chunks),
    )


def sampling_of(rows, edits=None, device="cpu"):
    """`rows` has each row's settings, and `edits` each row's three values by token."""
    edits = edits or [{}] * len(rows)
    usual = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    tensors = {name: torch.tensor([row.get(name, value) for row in rows]) for name, value in usual.items()}
    tensors |= {
        "top_k": tensors["top_k"].int(),
        "keys": torch.randint(-(2**63), 2**63 - 1, (len(rows),)),
        "edit_starts": torch.tensor([0, *map(len, edits)]).cumsum(0).int(),
        "edit_tokens": torch.tensor([token for row in edits for token in row], dtype=torch.int32),
        "edit_values": torch.tensor([values for row in edits for values in row.values()]).float().view(-1, 3),
    }
    return Sampling(**{name: tensor.to(device) for name, tensor in tensors.items()})


def assert_masks_are_obeyed(sample, logits, sampling):
    """Rows take no mask, a random one without their best token, or one that leaves only bit 31 or the last token."""
    count, size = logits.shape
    allowed = torch.zeros(3, -(-size // 32) * 32, dtype=torch.bool)
    allowed[0, :size] = torch.rand(size) < 0.3
    allowed[0, logits.argmax(1)], allowed[1, 31], allowed[2, size - 1] = False, True, True
    bits = (allowed.view(3, -1, 32).long() << torch.arange(32)).sum(2).int()
    masks, logits = TokenMasks(torch.tensor([0, -1, 0, 1, 0, 2, 0] * count).int()[:count], bits), logits.clone()
    logits[masks.indices > 0, 0] = torch.nan  # which a token that is not allowed may have
    tokens = sample(logits=logits, sampling=sampling, masks=masks)
    assert torch.equal(tokens, ops.sample(logits, sampling, masks))
    assert allowed[masks.indices, tokens][masks.indices >= 0].all()


def assert_spoiled_rows_are_found(sample, logits, sampling):
    """Such a row gets a token whose logit is not finite, and its neighbours get their usual tokens."""
    expected = ops.sample(logits, sampling)
    for first in (0, 1):
        spoiled = logits.clone()
        for index, row in enumerate(spoiled[first::2]):
            value, columns = ((torch.nan, slice(None)), (torch.nan, -2), (torch.inf, -2), (-torch.inf, slice(None)))[
                index % 4
            ]
            row[columns] = value
        tokens = sample(logits=spoiled, sampling=sampling)
        assert not spoiled.gather(1, tokens.long()[:, None])[first::2].isfinite().any()
        assert torch.equal(tokens[1 - first :: 2], expected[1 - first :: 2])


def assert_nan_stays_in_rows(caches, rows, attend):
    """These rows of the step are the second sequence's. Its queries and all of its blocks become NaN."""
    query = caches.write().query()
    expected = attend(query)
    query[rows], expected[rows] = torch.nan, torch.nan
    caches.ours.blocks[caches.tables[1]] = torch.nan
    torch.testing.assert_close(attend(query), expected, rtol=0, atol=0, equal_nan=True)
    assert expected.isnan().any(1).sum() == rows.stop - rows.start


def random_part(scheme, width, depth, dtype, has_bias=False):
    """Every finite code occurs. Outputs are near 1, and projections' scales lie far apart."""
    bias = torch.randn(width).to(dtype) if has_bias else None
    if scheme is None:
        return LinearTensors((torch.randn(width, depth) / depth**0.5).to(dtype), bias)
    if scheme.is_uint:
        spec = LinearWeight(("w",), (width,), depth, dtype, scheme=scheme)
        return replace(random_parts(spec, int(torch.randint(1 << 30, (), device="cpu")))[0], bias=bias)
    codes, shape = torch.randint(256, (width, depth * scheme.bits // 8)).byte(), (width, scheme.num_groups(depth))
    typical = {"int8": 80, "fp8": 100}.get(scheme.element, 4) * depth**0.5
    scales = 2 ** (2 * torch.rand(shape if scheme.scale_rows else ()).expand(shape) - 1) / typical
    fields = {"scales": scales.to(getattr(torch, scheme.scale_dtype)).float().contiguous()}
    if scheme.element == "int8":
        codes = codes.view(torch.int8)
    elif scheme.element == "fp8":
        codes = codes.masked_fill(codes % 128 == 127, 128).view(torch.float8_e4m3fn)
    elif scheme.element == "nvfp4":
        fields = {"scales": (scales * typical * 40).to(torch.float8_e4m3fn), "global_scale": width / typical / 1000}
    elif scheme.element == "mxfp4":
        fields = {"scales": (scales.log2().round() + 127).byte()}
    if scheme.has_zeros:
        fields["zeros"] = torch.randint(*((0, 17) if scheme.bits == 4 else (-128, 129)), shape, dtype=torch.int16)
    if scheme.act_order:
        fields["order"] = torch.randperm(depth).int()
    if scheme.activations and scheme.activations.has_static_scale:
        fields["input_scale"] = float(4 + 4 * torch.rand((), device="cpu")) / (448 if scheme.element == "fp8" else 127)
    return LinearTensors(codes, bias, **fields)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.numel() == 0 or torch.equal(*(one.contiguous().view(torch.uint8) for one in (actual, expected)))


def assert_quantized_alike(actual, expected, scheme, dtype, most_changed=0.002):
    """A 16-bit value that was rounded the other way moves its code by one step, and if it is a peak, its scale."""
    (codes, scales), (true_codes, true_scales) = actual, expected
    assert [(one.shape, one.dtype) for one in actual] == [(one.shape, one.dtype) for one in expected]
    if not len(codes):
        return
    assert not any(one.float().isnan().any() for one in (*actual, *expected))  # FP8's NaN is one rank from 448
    if scheme.element == "nvfp4":
        assert (scales.view(torch.uint8).int() - true_scales.view(torch.uint8)).abs().max() <= 1
        is_kept = (scales.view(torch.uint8) == true_scales.view(torch.uint8)).repeat_interleave(16, 1)
        assert 1 - is_kept.float().mean() <= most_changed
        moves = (_ranks(codes, scheme) - _ranks(true_codes, scheme))[is_kept]
    else:
        assert_rounding_apart(scales, true_scales, dtype)
        moves = _ranks(codes, scheme) - _ranks(true_codes, scheme)
        # FP8's steps near zero are finer than the rounding of a sum whose terms are far larger.
        rounding = torch.finfo(dtype).eps * true_codes.float().square().mean().sqrt()
        moves = moves.masked_fill((codes.float() - true_codes.float()).abs() <= rounding, 0)
    assert moves.abs().max() <= 1
    assert (moves != 0).float().mean() <= most_changed


def _ranks(codes, scheme):
    """Neighbouring values get neighbouring integers."""
    if scheme.element == "int8":
        return codes.int()
    bits, sign = codes.view(torch.uint8), 128
    if scheme.element == "nvfp4":
        bits, sign = ops.quantization.unpack_nibbles(bits), 8
    return torch.where(bits >= sign, sign - bits.int(), bits.int())
