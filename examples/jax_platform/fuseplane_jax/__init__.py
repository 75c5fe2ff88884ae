"""A platform that compiles each step whole, with JAX. Every start imports this file, so JAX is imported elsewhere."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from fuseplane import backend
from fuseplane.backend import Buckets, Device, Settings, StepLimits, hookimpl

FUSEPLANE_PLATFORMS = ["jax"]


class JaxSettings(Settings):
    memory_gib: float = Field(4, gt=0, le=1 << 20, description="how much of the host's memory an engine may use")
    seq_buckets: tuple[PositiveInt, ...] = Field((1,), description="batch sizes to compile for, below max_num_seqs")
    token_buckets: tuple[PositiveInt, ...] = Field((), description="the same below max_num_batched_tokens")
    context_buckets: tuple[PositiveInt, ...] = Field((512,), description="the same below max_model_len")
    max_batch_context: PositiveInt = Field(16384, description="most cached tokens that a step's attention gathers")


def probe(options: Mapping[str, Any]) -> Device:
    own = options["jax"]
    return Device(
        "jax",
        "the host, through XLA",
        "xla",
        torch_device="cpu",  # where the engine stages a step's inputs
        memory_bytes=int(own.memory_gib * 2**30),
        shares_host_memory=True,
        step_limits=StepLimits(max_prefills=1, mixes_prefill=False, max_batch_context=own.max_batch_context),
        buckets=Buckets(own.seq_buckets, own.token_buckets, own.context_buckets),
    )


@hookimpl
def fuseplane_platforms() -> list[backend.Platform]:
    return [backend.Platform("jax", probe, interface_version=1, priority=-1)]


@hookimpl
def fuseplane_settings() -> dict[str, type[Settings]]:
    return {"jax": JaxSettings}


@hookimpl
def fuseplane_defaults() -> list[backend.Default]:
    return [
        backend.Default("block_size", 128, "its attention takes no smaller blocks"),
        backend.Default("max_num_seqs", 8, "a batch is padded to its bucket"),
        backend.Default("max_num_batched_tokens", 64, "a prompt's chunk is padded to its bucket"),
    ]


@hookimpl
def fuseplane_runtime(device: Device) -> backend.Runtime:
    from .runtime import JaxRuntime

    return JaxRuntime(device)


@hookimpl
def fuseplane_linear_kernels() -> list[backend.LinearKernel]:
    from .linear import KERNELS

    return KERNELS


@hookimpl
def fuseplane_attention_backends() -> list[backend.AttentionBackend]:
    from .attention import BACKENDS

    return BACKENDS


@hookimpl
def fuseplane_kernels() -> list[backend.Kernel]:
    from .rowwise import KERNELS
    from .sampling import SAMPLE

    return [*KERNELS, SAMPLE]
