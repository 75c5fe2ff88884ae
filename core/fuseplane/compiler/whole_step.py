"""What a device with step limits or buckets can be asked to run."""

from collections.abc import Callable
from typing import Any

from fuseplane import ops
from fuseplane.backend import AttentionLayer, Device, LinearWeight
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.selection import REFERENCE, Choice
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.graph import arguments, op_nodes
from fuseplane.loading.description import ModelDescription


def _split(x: Any, widths: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(x[:, sum(widths[:index]) :][:, :width] for index, width in enumerate(widths))


def _write_kv(key: Any, value: Any, cache: Any, layer: AttentionLayer) -> Any:
    cache.write(layer, key, value)
    return key[:, :0]


# The ops that need no kernel, for they run on any library's arrays.
ON_ANY_ARRAYS: dict[str, Callable[..., Any]] = {
    **{op.name: op.reference for op in (ops.add, ops.embedding, ops.attention)},
    ops.linear.name: lambda x, weight, out_dtype: weight(x, out_dtype or weight.spec.dtype),
    ops.take_rows.name: lambda x, rows: x[rows],
    ops.split.name: _split,
    ops.write_kv.name: _write_kv,
}


def refuse_settings(given: EngineSettings, model: ModelDescription, device: Device) -> None:
    if not (device.step_limits or device.buckets):
        return
    asked = {"speculative_config": given.speculative_config is not None}
    cause = "limits what a step may hold"
    if device.buckets:
        cause = "compiles whole steps"
        asked |= {name: getattr(given, name) > 1 for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        asked |= {name: getattr(given, name) for name in ("enable_lora", "enable_expert_parallel")}
    if names := [name for name, is_asked in asked.items() if is_asked]:
        raise SettingsError(f"{device.platform} {cause}, so it cannot honour {' or '.join(names)}; leave that out")
    if device.buckets and model.pooling:
        raise SettingsError(f"{device.platform} {cause}, so it runs no pooling model; choose another platform")


def refuse_plan(plan: Plan, given: EngineSettings) -> None:
    selector, device, shapes = plan.selector, plan.selector.device, plan.step_shapes
    if shapes is None:
        return
    if shapes.max_context < (plan.cache.max_context if given.max_model_len else 2):
        raise SettingsError(
            f"{device.platform} takes sequences of up to {shapes.max_context} tokens, for a step's sequences times its "
            f"context may be {shapes.limits.max_batch_context} at most; lower max_model_len"
        )
    if not device.buckets:
        return
    if plan.cache.state_layers:
        cause = "compiles whole steps, so it runs no model with recurrent state"
        raise SettingsError(f"{device.platform} {cause}; choose another platform")
    lacking: dict[str, None] = {}
    for node, op in (pair for part in plan.ranges for pair in op_nodes(part.graph)):
        choices: list[Choice[Any]] = [selector.linear(arg) for arg in arguments(node) if isinstance(arg, LinearWeight)]
        choices += [selector.attention[selector.group_of(node)]] if "cache" in node.kwargs else []
        choices += [] if op.name in ON_ANY_ARRAYS else [selector.kernel(selector.site(node, op), op)]
        if references := [one for one in choices if one.chosen.name == REFERENCE]:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in references[0].passed_over.items())
            lacking[f"{op.name} ({reasons})" if reasons else op.name] = None
    if lacking:
        raise SettingsError(
            f"{device.platform} has no kernel for {', '.join(lacking)}, and PyTorch's references cannot run in the "
            "steps that it compiles; choose another model, other settings or another platform"
        )
