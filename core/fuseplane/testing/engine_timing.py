"""Whole engines' times, beside transformers' and the device's measured limits. None is a reason to fail."""

import gc
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from fuseplane.compiler.plan import Plan
from fuseplane.errors import SettingsError
from fuseplane.testing import cases, engines
from fuseplane.testing.cases import Case
from fuseplane.testing.outcome import Details, Skipped
from fuseplane.testing.subject import Subject, plan_for
from fuseplane.testing.timing import seconds_per_call
from fuseplane.worker.harness import Failed

Generate = Callable[[int, int, int], None]  # takes the batch size, the prompts' length and the number of new tokens


@dataclass(frozen=True)
class Shape:
    """Of a Llama, under the names in its config."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    vocab_size: int = 128256

    @property
    def kv_width(self) -> int:
        return self.hidden_size * self.num_key_value_heads // self.num_attention_heads

    @property
    def layer_parameters(self) -> int:
        """Of all layers together."""
        outputs = 3 * self.intermediate_size + 2 * self.hidden_size + 2 * self.kv_width
        return self.num_hidden_layers * self.hidden_size * outputs

    def prompt_flops(self, length: int) -> int:
        return 2 * length * (self.layer_parameters + self.num_hidden_layers * self.hidden_size * length)

    def cache_bytes(self, num_tokens: int) -> int:
        return 4 * self.num_hidden_layers * self.kv_width * num_tokens


@dataclass(frozen=True)
class Workload:
    batch_size: int = 64
    short_prompt: int = 32
    long_prompt: int = 2048
    new_tokens: int = 128
    repeats: int = 3

    @property
    def names(self) -> tuple[str, ...]:
        """Of its three rates."""
        return "batch 1", f"batch {self.batch_size}", f"prompt of {self.long_prompt}"


SHAPES = {"1B": Shape(2048, 8192, 16, 32, 8, True), "8B": Shape(4096, 14336, 32, 32, 8, False)}  # Llama 3.2's and 3.1's
_EMULATED_SHAPES = {"1B": Shape(128, 128, 1, 2, 1, True, 96), "8B": Shape(256, 256, 2, 2, 1, False, 96)}
SCHEMES = {
    "bf16": None,
    "fp8": cases.SCHEMES["fp8_token"],
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
}
_GEMM_SIDE = 8192
_PEER_NEW_TOKENS = 32  # its steps are slow, and all alike


class TimedModel:
    """A Llama of one of the shapes, with these changes to its config, on dummy weights."""

    def __init__(self, subject: Subject, shape_name: str, changes: Mapping[str, Any]) -> None:
        self._subject, self._case = subject, subject.sized(Case("Llama"))
        self.shape = (_EMULATED_SHAPES if subject.is_emulated else SHAPES)[shape_name]
        self.work = work = _workload(subject)
        decoded = work.batch_size * (work.short_prompt + work.new_tokens + self._case.block_size)
        self._cache_tokens = max(decoded, 2 * work.long_prompt)
        self._settings = {
            "model": subject.write_model({**_config(self.shape, work), **changes}),
            "max_num_seqs": work.batch_size,
            "max_num_batched_tokens": subject.effort(work.long_prompt, work.long_prompt, 512),
            "num_gpu_blocks_override": -(-self._cache_tokens // self._case.block_size),
        }

    def plan(self, **settings: Any) -> Plan:
        subject = self._subject
        try:
            given = subject.engine_settings(self._case) | self._settings | settings
            return plan_for(given, subject.plugins, subject.device)
        except SettingsError as error:
            raise Skipped(str(error)) from None

    def rates(self, **settings: Any) -> list[float]:
        """Tokens per second, for each of the workload's names."""
        stored_bytes, _ = _weight_bytes(self.plan(**settings))
        if reason := _why_no_room(self._subject, stored_bytes + self.shape.cache_bytes(self._cache_tokens)):
            raise Skipped(reason)

        def generate(batch_size: int, length: int, count: int) -> None:
            for output in engines.generate(llm, _prompts(self.shape, batch_size, length), engines.greedy(count)):
                if (done := output.outputs[0]).finish_reason != "length":
                    raise Failed(f"a request ends after {len(done.token_ids)} of {count} tokens: {done.stop_reason}")

        with engines.engine(self._subject, self._case, **self._settings | settings) as llm:
            return _rates(generate, self.work)


def time_engine(subject: Subject, shape_name: str, scheme: str) -> Details:
    """At the default level, on dummy weights."""
    model = TimedModel(subject, shape_name, {"quantization_config": SCHEMES[scheme]})
    shape, work, (_, read_bytes) = model.shape, model.work, _weight_bytes(model.plan())
    subject.trying(f"a {shape_name}-shaped Llama in {scheme}")
    rates = model.rates()
    bandwidth, peak = _limits(subject)
    peer_rates = _peer_rates(subject, shape) or (None, None, None)

    context = work.short_prompt + work.new_tokens // 2
    limits = [bandwidth * size / (read_bytes + shape.cache_bytes(size * context)) for size in (1, work.batch_size)]
    limits.append(peak * work.long_prompt / shape.prompt_flops(work.long_prompt))
    shares = ("share_of_bandwidth", "share_of_bandwidth", "share_of_peak")
    times, parts = [], []
    for name, rate, peer, share, limit in zip(work.names, rates, peer_rates, shares, limits, strict=True):
        times.append(
            {"workload": name, "tokens_per_second": rate, "transformers_tokens_per_second": peer, share: rate / limit}
        )
        beside = "does not fit" if peer is None else f"{peer:.1f}"
        parts.append(f"{name}: {rate:.1f} tokens/s, transformers {beside}, {rate / limit:.0%} of the {share[9:]}")
    return {
        "input": f"{shape.num_hidden_layers} layers of width {shape.hidden_size}, {read_bytes} bytes of weights a step",
        "times": times,
        "bytes_per_second": bandwidth,
        "flops_per_second": peak,
        "summary": f"{'; '.join(parts)} ({bandwidth / 1e9:.1f} GB/s, {peak / 1e12:.2f} TFLOP/s)",
    }


def _workload(subject: Subject) -> Workload:
    return subject.effort(Workload(2, 4, 16, 2, 1), Workload(), Workload(new_tokens=16, repeats=1))


def _config(shape: Shape, work: Workload) -> dict[str, Any]:
    return vars(shape) | {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2 * work.long_prompt}


def _prompts(shape: Shape, batch_size: int, length: int) -> list[list[int]]:
    return [[(seq * length + at) % shape.vocab_size for at in range(length)] for seq in range(batch_size)]


def _weight_bytes(plan: Plan) -> tuple[int, int]:
    """Those that are stored, and those that a step reads."""
    weights = plan.linear_weights
    has_head = any(weight.role == "head" for weight in weights)
    looked_up = sum(weight.num_bytes for weight in weights if weight.role == "embedding" and has_head)
    stored = sum(weight.num_bytes for weight in weights)
    return stored, stored - looked_up


def _why_no_room(subject: Subject, num_bytes: int) -> str | None:
    needed, room = 1.5 * num_bytes, subject.target.device.memory_bytes  # with the activations, and a weight twice
    return (
        f"it needs {needed / 2**30:.1f} GiB, and the device has {room / 2**30:.1f} GiB free" if needed > room else None
    )


def _rates(generate: Generate, work: Workload) -> list[float]:
    """Tokens per second: decoding alone and in a batch, with the prompts' time taken out, and reading a long prompt."""

    def seconds(*sizes: int) -> float:
        return min(timeit.repeat(partial(generate, *sizes), setup=gc.enable, repeat=work.repeats, number=1))

    rates = []
    for size in (1, work.batch_size):
        generate(size, work.short_prompt, 2)  # which captures the CUDA graphs
        whole, first = (seconds(size, work.short_prompt, count) for count in (work.new_tokens + 1, 1))
        rates.append(size * work.new_tokens / (whole - first if whole > first else whole))
    return [*rates, work.long_prompt / seconds(1, work.long_prompt, 1)]


@cache
def _limits(subject: Subject) -> tuple[float, float]:
    """Bytes a second in the best of PyTorch's sum, GEMV and copy, and operations a second in its GEMM."""
    subject.trying("the device's bandwidth and peak")
    with subject.runtime() as runtime:
        device, timed = runtime.device.torch_device, partial(seconds_per_call, subject, runtime)
        rows = 64 if subject.is_emulated else int(min(1 << 16, runtime.device.memory_bytes // (8 * 4096 * 4)))
        source = torch.ones(rows, 4096, device=device)  # far more than a cache holds
        target = torch.zeros_like(source)
        calls = ((1, source.sum), (1, partial(torch.mv, source, source[0])), (2, partial(target.copy_, source)))
        bandwidth = max(passes * source.nbytes / timed(call) for passes, call in calls)
        # On random values, which draw the most power. Without BF16 instructions, a CPU is faster in float32.
        side, dtypes = subject.effort(64, _GEMM_SIDE, 1024), [torch.bfloat16, *[torch.float32] * (device == "cpu")]
        squares = (torch.randn(side, side, dtype=dtype, device=device) for dtype in dtypes)
        return bandwidth, max(2 * side**3 / timed(partial(torch.mm, square, square.T)) for square in squares)


@cache
def _peer_rates(subject: Subject, shape: Shape) -> list[float] | None:
    """Of transformers' `generate`, in bfloat16. None if that does not fit."""
    tables = (2 - shape.tie_word_embeddings) * shape.hidden_size * shape.vocab_size
    if _why_no_room(subject, 2 * (shape.layer_parameters + tables)):
        return None
    subject.trying("the same model in transformers")
    from transformers import AutoModelForCausalLM, LlamaConfig

    work = _workload(subject)
    gc.collect()
    with subject.runtime() as runtime:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**_config(shape, work)), dtype=torch.bfloat16)
        model = model.to_empty(device=runtime.device.torch_device).eval().requires_grad_(False)
        model.tie_weights()
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.fill_(2**-12)
        for layer in model.model.layers[:: 1 if runtime.device.uses_host_memory else shape.num_hidden_layers]:
            layer.register_forward_hook(lambda *_: subject.progress())

        def generate(batch_size: int, length: int, count: int) -> None:
            ids = torch.tensor(_prompts(shape, batch_size, length), device=runtime.device.torch_device)
            options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
            model.generate(ids, max_new_tokens=count, min_new_tokens=count, **options).tolist()

        return _rates(generate, replace(work, new_tokens=min(work.new_tokens, _PEER_NEW_TOKENS)))
