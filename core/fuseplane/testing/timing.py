"""Times, beside PyTorch's and transformers'. They are reported, and none is a reason to fail."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuseplane import ops
from fuseplane.backend import AttentionBackend, AttentionLayer, Kernel, LinearKernel, Runtime
from fuseplane.llm import LLM
from fuseplane.reference.attention import REFERENCE_ATTENTION, ReferenceCache
from fuseplane.reference.linear import ReferenceLinear
from fuseplane.sampling_params import SamplingParams
from fuseplane.testing import attention, linear, steps
from fuseplane.testing.cases import Case
from fuseplane.testing.outcome import Details, Skipped
from fuseplane.testing.pages import Pages
from fuseplane.testing.ranks import require_two_ranks
from fuseplane.testing.rig import Rig, describe, describe_weight
from fuseplane.testing.search import find_sites, sites_in
from fuseplane.testing.steps import Spans, StepWriter
from fuseplane.testing.subject import Subject

_WIDTHS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}  # Llama 3.2's and 3.1's
_SHRUNK = {"1B": (128, 128, 1, 2, 1), "8B": (256, 256, 2, 2, 1)}  # under emulation
_REPEATS = 20


class TorchLinear(ReferenceLinear):
    """PyTorch's own product, on weights that were dequantised beforehand."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._dense = {id(one): ops.dequantize_weight(one, self.spec.scheme).to(self.spec.dtype) for one in self._parts}
        count = len(self.spec.names)
        for start in range(0, len(self._parts), count):
            merged = self._parts[start : start + count]
            self._dense[id(merged[0])] = torch.cat([self._dense.pop(id(one)) for one in merged])

    def _product(self, x: Tensor, parts: Any, out_dtype: torch.dtype) -> Tensor:
        x = x[:, : self.spec.in_features].to(self.spec.dtype)
        return functional.linear(x, self._dense[id(parts[0])]).to(out_dtype)


class TorchCache(ReferenceCache):
    """PyTorch's own attention, on pages that it gathers. Windows and sinks are left out."""

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        results = []
        for start, end, slots in self._sequences:
            stored = self._rows(layer)[slots].to(query.dtype).view(len(slots), -1, layer.num_kv_heads, layer.head_size)
            keys, values = stored[None, :, 0], stored[None, :, -1, :, : layer.value_size]
            heads = (query[None, start:end].unflatten(-1, (layer.num_heads, -1)), keys, values)
            own, keys, values = (one.transpose(1, 2) for one in heads)
            is_prompt = end > start + 1
            mixed = functional.scaled_dot_product_attention(own, keys, values, is_causal=is_prompt, enable_gqa=True)
            results.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(results)


def _torch_linear(kernel: LinearKernel) -> LinearKernel:
    return replace(kernel, pack=lambda spec, parts, runtime: TorchLinear(spec, parts, runtime, kernel.consumes(spec)))


def _seconds(subject: Subject, runtime: Runtime, call: Callable[[], object]) -> float:
    """Of one call from Python, in a run of them. Every rank makes as many."""

    def timed(count: int) -> float:
        begin = time.perf_counter()
        for _ in range(count):
            call()
        runtime.fence()()
        return (time.perf_counter() - begin) / count

    first = timed(1)  # which may compile
    if subject.is_emulated:
        return first
    count = _REPEATS if subject.group else max(1, min(_REPEATS, int(0.05 / timed(1))))
    return median(timed(count) for _ in range(3))


def _steps(subject: Subject) -> list[Spans]:
    context, prompt = (32, 4) if subject.is_emulated else (1024, 256)
    return [steps.spans_of((context - 1, context)), steps.spans_of((0, prompt))]


def _beside(
    subject: Subject, runtime: Runtime, title: str, tried: list[Spans], *sides: Callable[[Spans], Callable[[], object]]
) -> Details:
    """A side makes a step ready, and gives the call to time."""
    times = []
    for spans in tried:
        subject.trying(f"{title}\n{steps.describe(spans)}")
        ours, theirs = (round(_seconds(subject, runtime, side(spans)) * 1e6, 1) for side in sides)
        times.append({"tokens": len(steps.tokens_of(spans)), "microseconds": ours, "pytorch_microseconds": theirs})
    summary = "; ".join("at {tokens}: {microseconds} us, PyTorch {pytorch_microseconds}".format(**t) for t in times)
    return {"input": title.replace("\n", " "), "times": times, "summary": summary}


def time_kernel(subject: Subject, kernel: Kernel) -> Details:
    sites = sorted(find_sites(subject, kernel), key=lambda one: (one.case.dtype != "bfloat16", one.case.size == "odd"))
    if (found := sites[0]).variation.num_ranks > 1:
        require_two_ranks(subject)
    if not subject.is_emulated:
        full = sites_in(subject, replace(found.case, size="full"), found.variation, kernel.op)
        found = next((one for one in full if kernel.declines(one.site) is None), found)
    first, last = found.tokens
    tried = [spans for spans in _steps(subject) if first <= len(steps.tokens_of(spans)) <= last]
    with subject.runtime() as runtime:
        run, torch_attention = kernel.load(found.site, runtime), replace(REFERENCE_ATTENTION, load=TorchCache)
        ours = Rig(subject, found, runtime, run)
        theirs = Rig(subject, found, Runtime(runtime.device), found.op.reference, torch_attention, _torch_linear)
        sides = (
            lambda spans: partial(run, **ours.stage(spans)),
            lambda spans: partial(found.op, **theirs.stage(spans)),
        )
        return _beside(subject, runtime, describe(found), tried or [steps.spans_of((0, first))], *sides)


def time_linear(subject: Subject, kernel: LinearKernel) -> Details:
    accepted = linear.accepted_weights(subject, kernel, list(linear.SCHEMES))
    weight = next((one for one in accepted if one.scheme and one.scheme.bits == 4), accepted[0])
    full = replace(weight, names=weight.names[:1], widths=(4096,), in_features=4096)
    weight = weight if subject.is_emulated or kernel.declines(full) else full
    parts, seed = linear.random_parts(weight, subject.settings.seed), subject.settings.seed
    with subject.runtime() as runtime:
        ours = linear.Product(kernel, weight, parts, runtime, seed)
        dense = _torch_linear(replace(kernel, consumes=lambda _: None))
        theirs = linear.Product(dense, weight, parts, Runtime(runtime.device), seed)
        sides = (lambda spans: ours.calls(spans)[0], lambda spans: theirs.calls(spans)[0])
        return _beside(subject, runtime, describe_weight(weight), _steps(subject), *sides)


def time_attention(subject: Subject, backend: AttentionBackend) -> Details:
    shape = attention.accepted_shapes(subject, backend)[0]
    heads = (16, 1, 576, 0.1, None, 512) if shape.layer.latent_size else (32, 8, 128, 0.1)
    full = replace(shape, layer=AttentionLayer(1, *heads))
    shape = shape if subject.is_emulated or backend.declines(full.spec) else full

    def ready(pages: Pages, spans: Spans) -> Callable[[], object]:
        pages.prepare(spans, with_step=True, free_value=0)
        query = pages.rows("query", spans, shape.layer.num_heads * shape.layer.head_size)
        return partial(pages.cache.attend, shape.layer, query, None)

    with subject.runtime() as runtime:
        caches = backend.load(shape.spec, runtime), TorchCache(shape.spec, runtime)
        both = (Pages(one, StepWriter(shape.block_size, runtime.device.torch_device, 2), 0) for one in caches)
        return _beside(subject, runtime, str(shape), _steps(subject), *(partial(ready, pages) for pages in both))


def time_decode(subject: Subject, name: str) -> Details:
    """At batch 1 and the default level, in bfloat16."""
    sizes = (_SHRUNK if subject.is_emulated else SHAPES)[name]
    config: dict[str, Any] = dict(zip(_WIDTHS, sizes, strict=True))
    config |= {"vocab_size": 96 if subject.is_emulated else 128256, "tie_word_embeddings": name == "1B"}
    config |= {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048}
    hidden, inner, layers, heads, kv_heads = sizes
    table = 2 * hidden * config["vocab_size"]
    read = 2 * layers * hidden * (3 * inner + 2 * hidden + 2 * hidden * kv_heads // heads) + table  # for each token
    needed, room = 1.25 * (read + table * (name != "1B")) + 4 * table, subject.running_device.memory_bytes
    if needed > 0.9 * room:
        raise Skipped(f"it needs {needed / 2**30:.1f} GiB, and the device has {room / 2**30:.1f} GiB free")
    prompt, count = list(range(1, 5 if subject.is_emulated else 33)), subject.effort(2, 128, 16)

    subject.trying(f"a {name}-shaped Llama")
    settings = subject.engine_settings(Case("Llama"))
    settings.update(model=subject.write_model(config), max_num_seqs=1, max_num_batched_tokens=32)
    with LLM(**settings, num_gpu_blocks_override=64) as llm:

        def generate(tokens: int) -> None:
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)

        llm_rate = _tokens_per_second(subject, generate, count)
    subject.trying(f"a {name}-shaped Llama in transformers")
    with subject.runtime() as runtime:
        bandwidth = _bandwidth(subject, runtime)
        peer_rate = _tokens_per_second(subject, _transformers(config, prompt, runtime), min(count, 32))
    share = llm_rate * read / bandwidth
    return {
        "input": f"{layers} layers of width {hidden}, {read} bytes read for each token",
        "tokens_per_second": llm_rate,
        "transformers_tokens_per_second": peer_rate,
        "bytes_per_second": bandwidth,
        "share_of_bandwidth": share,
        "summary": f"{llm_rate:.1f} tokens/s, transformers {peer_rate:.1f}; {share:.0%} of {bandwidth / 1e9:.1f} GB/s",
    }


def _tokens_per_second(subject: Subject, generate: Callable[[int], object], count: int) -> float:
    """The prompt's time is taken out."""

    def timed(tokens: int) -> float:
        begin = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - begin

    repeats = subject.effort(1, 3, 3)
    generate(2)
    whole, first = (min(timed(tokens) for _ in range(repeats)) for tokens in (count + 1, 1))
    return count / (whole - first) if whole > first else (count + 1) / whole


def _bandwidth(subject: Subject, runtime: Runtime) -> float:
    """The best of PyTorch's sum, product and copy, on far more than a cache holds."""
    rows = 64 if subject.is_emulated else int(min(1 << 16, runtime.device.memory_bytes // (8 * 4096 * 4)))
    source = torch.ones(rows, 4096, device=runtime.device.torch_device)
    target = torch.zeros_like(source)
    calls = ((1, source.sum), (1, partial(torch.mv, source, source[0])), (2, partial(target.copy_, source)))
    return max(passes * source.nbytes / _seconds(subject, runtime, call) for passes, call in calls)


def _transformers(config: dict[str, Any], prompt: list[int], runtime: Runtime) -> Callable[[int], object]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    gc.collect()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)
    model = model.to_empty(device=runtime.device.torch_device).eval().requires_grad_(False)
    model.tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.fill_(2**-12)  # values do not change the time, and random ones would take long to make
    ids = torch.tensor([prompt], device=runtime.device.torch_device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    return lambda tokens: model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, **options).tolist()
