"""The least changes of settings with which a model fits. Each is planned in full."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil

import torch

from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.explain.fit import Deployment, Fit
from fuseplane.loading.online import MIXED, OnlineFormat
from fuseplane.loading.quantization import online_format

MAX_RANKS = 64
USUAL_HOST = 8  # its devices. Beyond them, only sizes that copy each KV head equally often are tried
_QUANTIZATIONS = {"int8": 8, "fp8": 8, "int4": 4}  # the least error first, each with its bits
Goal = Callable[[Fit], bool]


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, int | str]
    fit: Fit


def remedies(deployment: Deployment, fit: Fit) -> list[Remedy]:
    """Of each kind of change: the least with which the engine starts, and the least that holds a whole request."""
    if fit.num_requests:
        return []
    attempt, budget = cache(partial(_attempt, deployment)), max(fit.memory.budget_bytes, 1)
    goals = [_starts, _holds_a_request] if fit.refusal else [_holds_a_request]
    found = [] if fit.refusal else [attempt(max_model_len=fit.longest_request), attempt(kv_cache_dtype="fp8")]
    found = [one for one in found if one and _holds_a_request(one.fit)]
    if can_add_ranks(deployment, fit):
        found += _fewest_ranks(deployment, fit.memory.weight_bytes / budget, goals, attempt)

    # A plan takes a second, so none is made where the codes alone exceed the budget.
    values = sum(max(one.num_experts, 1) * one.in_features * one.out_features for one in fit.plan.linear_weights)
    loads = [(change, values * bits / 8 / budget) for change, bits in _smaller_types(deployment)]
    for goal in goals:
        tried = (attempt(**change) for change, load in loads if load < 1)
        found.append(next((one for one in tried if one and goal(one.fit)), None))
    if loads and fit.refusal and found[-2] is None and can_add_ranks(deployment, fit):  # none starts without more ranks
        change, load = loads[-1]
        found.append(next(_fewest_ranks(deployment, load, [_starts], partial(attempt, **change)), None))
    return list({repr(one.settings): one for one in found if one}.values())


def _starts(fit: Fit) -> bool:
    return fit.refusal is None


def _holds_a_request(fit: Fit) -> bool:
    return fit.num_requests > 0


def _smaller_types(deployment: Deployment) -> Iterator[tuple[dict[str, str], int]]:
    """Each change, and the bits that it leaves a weight at least."""
    if deployment.model.dtype == torch.float32 and deployment.model.checkpoint_format is None:
        yield {"dtype": "bfloat16"}, 16
    if can_quantize(deployment):
        names, current = list(_QUANTIZATIONS), deployment.settings.quantization
        current = "int4" if current in ("w4a16", MIXED) else current
        for name in names[names.index(current) + 1 :] if current in names else names:
            yield {"quantization": name}, _QUANTIZATIONS[name]


def can_quantize(deployment: Deployment) -> bool:
    """A quantised checkpoint stays as it is."""
    return isinstance(deployment.model.checkpoint_format, OnlineFormat | None)


def can_add_ranks(deployment: Deployment, fit: Fit) -> bool:
    """Ranks in host memory share it, and an untraced model cannot be divided."""
    return not fit.device.uses_host_memory and deployment.model.architecture.is_traced


def _fewest_ranks(
    deployment: Deployment, load: float, goals: Sequence[Goal], attempt: Callable[..., Remedy | None]
) -> Iterator[Remedy | None]:
    """For each goal; then the next power of two, which divides most evenly. `load` is the weights over the budget."""
    current = deployment.settings.tensor_parallel_size
    least = max(current + 1, ceil(load) if current == 1 else 0)
    sizes = [size for size in range(least, MAX_RANKS + 1) if size <= USUAL_HOST or not deployment.fuller_ranks(size)]

    def ends_search(goal: Goal, size: int) -> bool:
        """A rank's share only shrinks as ranks are added, until the model cannot be divided any further."""
        found = attempt(tensor_parallel_size=size)
        return found is None or goal(found.fit)

    for goal in goals:
        ends = partial(ends_search, goal)
        steps = [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]
        if (enough := next(filter(ends, steps), None)) is None:
            return
        failed = max((size for size in steps if size < enough), default=0)
        between = [size for size in sizes if failed < size < enough]
        # Shares often shrink only at a power of two, which one more plan shows.
        fewest = between[bisect_left(between, True, key=ends)] if between and ends(between[-1]) else enough
        yield attempt(tensor_parallel_size=fewest)
        sizes = sizes[sizes.index(fewest) :]
    yield attempt(tensor_parallel_size=enough)


def _attempt(deployment: Deployment, **values: int | str) -> Remedy | None:
    """None if the model or the platform does not allow it."""
    changed, model = deployment.changed(**values), deployment.model
    if "quantization" in values:
        online = online_format(str(values["quantization"]), model.config, changed.settings, changed.plugins)
        model = replace(model, checkpoint_format=online)
    if "dtype" in values:
        model = replace(model, dtype=getattr(torch, str(values["dtype"])))
    changed = replace(changed, model=replace(model, max_context=changed.settings.max_model_len or model.max_context))
    try:
        return Remedy(values, changed.fit(changed.plan()))
    except (SettingsError, CheckpointError):
        return None
