"""The settings that an optimisation level presets. One that is None is left to the level and the platform."""

import json
import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from fuseplane.config import vllm
from fuseplane.config.base import Settings, comma_separated
from fuseplane.errors import suggest


class CompilationMode(StrEnum):
    NONE = "NONE"
    VLLM_COMPILE = "VLLM_COMPILE"


class CUDAGraphMode(StrEnum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"


# vLLM's numbers for the modes, and its names for our ops.
_MODE_NUMBERS = {"0": "NONE", "1": "STOCK_TORCH_COMPILE", "2": "DYNAMO_TRACE_ONCE", "3": "VLLM_COMPILE"}
_CAPTURE_NUMBERS = {"0": "NONE", "1": "PIECEWISE", "2": "FULL"}
_OP_ALIASES = {
    "quant_fp8": "quantize",
    "unified_attention": "attention",
    "unified_attention_with_output": "attention",
    "unified_mla_attention": "latent_attention",
    "unified_mla_attention_with_output": "latent_attention",
    "unified_kv_cache_update": "write_kv",
    "unified_mla_kv_cache_update": "write_kv",
}


def op_name(spelling: str) -> str:
    """The op that an entry of `custom_ops` or `splitting_ops` names, without its sign or namespace."""
    name = spelling.lstrip("+-").replace("::", ".").rpartition(".")[2]
    return _OP_ALIASES.get(name, name)


class PassConfig(vllm.VllmSettings):
    """Also takes the flag of any installed backend's own fusion."""

    model_config = ConfigDict(extra="allow")
    absent: ClassVar = vllm.PASSES

    fuse_norm_quant: bool | None = Field(None, description="RMSNorm, with any residual add, and quantisation")
    fuse_act_quant: bool | None = Field(None, description="SiLU-multiply and quantisation")
    fuse_attn_quant: bool | None = Field(None, description="attention, plain or MLA, writes quantised output")
    fuse_act_padding: bool | None = Field(None, description="residual add, RMSNorm, and padding for the next GEMM")
    fuse_mla_dual_rms_norm: bool | None = Field(None, description="the norms of MLA's two latents")
    fuse_rope_kvcache: bool | None = Field(None, description="rotary embedding and the cache write")
    enable_qk_norm_rope_fusion: bool | None = Field(None, description="per-head norms of Q and K, and rotary embedding")
    fuse_qk_norm_rope_kvcache: bool | None = Field(
        None, description="those norms, rotary embedding and the cache write"
    )
    fuse_rope_kvcache_cat_mla: bool | None = Field(None, description="MLA's rotary embedding, joining and cache write")
    fuse_allreduce_rms: bool | None = Field(None, description="all-reduce and RMSNorm")
    enable_sp: bool | None = Field(None, description="sequence parallelism")
    fuse_gemm_comms: bool | None = Field(None, description="overlap GEMMs with collectives; turns on enable_sp")

    rope_kvcache_fusion_max_token_num: int | None = Field(
        None, ge=0, description="the longest step in which rotary embedding fuses with the cache write"
    )
    fi_allreduce_fusion_max_size_mb: float | None = Field(None, ge=0, description="the largest all-reduce that fuses")
    sp_min_token_num: int | None = Field(None, ge=0, description="the shortest step that is sequence-parallel")

    @model_validator(mode="before")
    @classmethod
    def _backends_flags(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or not (others := [name for name in values if name not in cls.model_fields]):
            return values
        return {**values, **{name: _backend_flag(name, values[name]) for name in others}}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in type(self).model_fields and not name.startswith("_"):
            value = getattr(PassConfig(**{name: value}), name)
        super().__setattr__(name, value)


def _backend_flag(name: str, value: Any) -> bool | None:
    from fuseplane.plugins import Plugins  # only a name that is not the core's is worth asking the backends about

    known = dict.fromkeys((*PassConfig.model_fields, *Plugins().fusion_flags()))
    if name not in known:
        raise ValueError(f"{name} is not a known setting; {suggest(name, known, 'choose from ' + ', '.join(known))}")
    try:
        return None if value is None else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"{name}={value!r} is invalid; it should be true or false") from None


FUSION_FLAGS = tuple(name for name, field in PassConfig.model_fields.items() if field.annotation == bool | None)


class CompilationConfig(vllm.VllmSettings):
    absent: ClassVar = vllm.COMPILATION
    renamed: ClassVar = {"level": "mode"}

    mode: CompilationMode | None = Field(
        None,
        description="VLLM_COMPILE (3) applies the level's fusions and lets Inductor compile; NONE (0) does neither",
    )
    cudagraph_mode: CUDAGraphMode | None = Field(None, description="how steps are recorded and replayed")
    custom_ops: list[str] | None = Field(
        None, description="all, none, +op and -op: which plain ops run the backend's kernels"
    )
    splitting_ops: list[str] | None = Field(None, description="ops that a piecewise recording leaves out")
    use_inductor_graph_partition: bool | None = Field(
        None, description="let Inductor compile across splitting ops, and split the recording afterwards"
    )
    debug_dump_path: str | None = Field(None, description="a folder that gets the graph before and after each pass")
    cache_dir: str | None = Field(
        None, description="where compiled pieces are kept; by default $FUSEPLANE_CACHE_DIR, or ~/.cache/fuseplane"
    )
    pass_config: PassConfig = Field(default_factory=PassConfig, description="the fusions")

    def runs_kernel(self, op: str) -> bool:
        """Whether `custom_ops` lets this op run a backend's kernel."""
        entries = self.custom_ops or []
        signs = [entry[0] for entry in entries if entry[0] in "+-" and op_name(entry) == op_name(op)]
        return signs[0] == "+" if signs else "none" not in entries

    @field_validator("mode", mode="before")
    @classmethod
    def _mode(cls, value: Any) -> Any:
        name = _enum_name(value, _MODE_NUMBERS)
        if name in ("STOCK_TORCH_COMPILE", "DYNAMO_TRACE_ONCE"):
            raise ValueError(
                f"mode={name} is unsupported, for Dynamo never traces a model; choose NONE or VLLM_COMPILE"
            )
        return name

    @field_validator("cudagraph_mode", mode="before")
    @classmethod
    def _capture(cls, value: Any) -> Any:
        return _enum_name(value, _CAPTURE_NUMBERS)

    @field_validator("custom_ops", "splitting_ops", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return comma_separated(value)

    @field_validator("custom_ops")
    @classmethod
    def _consistent(cls, entries: list[str] | None) -> list[str] | None:
        seen: dict[str, str] = {}
        for entry in entries or ():
            is_base = entry in ("all", "none")
            if not is_base and entry[0] not in "+-":
                raise ValueError(f"custom_ops has {entry}, which lacks a sign; write all, none, +{entry} or -{entry}")
            other = seen.setdefault("" if is_base else op_name(entry), entry)
            if other[0] != entry[0]:
                raise ValueError(f"custom_ops has both {other} and {entry}; keep one")
        return entries

    @field_validator("debug_dump_path", "cache_dir", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return str(value) if type(value) is int else value or None

    @field_validator("pass_config", mode="before")
    @classmethod
    def _nested(cls, value: Any) -> Any:
        return nested_settings(value)


class KernelConfig(Settings):
    enable_flashinfer_autotune: bool | None = Field(None, description="tune that library's kernels during warm-up")


def nested_settings(value: Any) -> Any:
    """A group of settings may come as None or as JSON text, and its names may have hyphens."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            return value
    if isinstance(value, Mapping):
        return {str(name).replace("-", "_"): one for name, one in value.items()}
    return {} if value is None else value


def _enum_name(value: Any, numbers: Mapping[str, str]) -> Any:
    return None if value is None else numbers.get(str(value), str(value).rpartition(".")[2].upper())
