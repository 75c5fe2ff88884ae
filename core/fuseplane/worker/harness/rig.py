"""One site, run alone on generated inputs: by a kernel on its device, or by the reference."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fuseplane import ops
from fuseplane.backend import (
    LOGIT_ROWS,
    TOKENS,
    AttentionBackend,
    AttentionLayer,
    Constant,
    Group,
    HeadWeight,
    InputScale,
    Kernel,
    LinearKernel,
    LinearWeight,
    Parameter,
    Runtime,
    Site,
    StateLayer,
    TensorSpec,
)
from fuseplane.compiler.emulation import OnReferences
from fuseplane.compiler.lora import LoraTable
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.target import Target
from fuseplane.graph import output_specs, source_of
from fuseplane.loading.dummy import RandomSource
from fuseplane.loading.weights import Weight, load_weights
from fuseplane.worker.harness import Failed, steps
from fuseplane.worker.harness.compare import FP8_ACCUMULATOR, INNER_ROUNDING, ROUNDING, has_same_bits
from fuseplane.worker.harness.pages import Pages, held_by_fp8, on_grid, scattered
from fuseplane.worker.harness.states import NUM_PADDING_ROWS, NUM_SLOTS, StateSlots
from fuseplane.worker.harness.steps import Rows, Spans, StepWriter, Token

_OBJECTS = ("cache", "group", "sampling", "masks", "states", "sequences")
_PADDING = (-1, 0)  # the token of a row that only fills up a rank's share, or a captured step


@dataclass(frozen=True, eq=False)
class PlannedSite:
    plan: Plan
    tokens: tuple[int, int]  # the shortest and longest steps that get here
    node: fx.Node
    op: ops.Op
    site: Site

    @property
    def attention(self) -> AttentionBackend:
        return self.plan.selector.attention[self.plan.selector.group_of(self.node)].chosen


class Rig:
    def __init__(
        self,
        found: PlannedSite,
        kernel: Kernel,
        runtime: Runtime,
        target: Target,
        seed: int = 0,
        group: Group | None = None,
        capacity: int = 0,
    ) -> None:
        """`capacity` is that of `Pages`."""
        self._found, self._runtime, self._target, self._group = found, runtime, target, group
        self.call = target.kernel(kernel, found.op).load(found.site, runtime)
        self._seed, self._device, plan = seed, runtime.device.torch_device, found.plan
        self._weights: dict[Weight, Any] = {}
        logits = plan.graph.output_node().all_input_nodes[0]
        kept = [arg for arg in found.site.args.values() if isinstance(arg, StateLayer)]
        self._writer = StepWriter(plan.cache, runtime, logits.meta["spec"].width, num_slots=NUM_SLOTS if kept else 0)
        self.slots = StateSlots(states, kept, seed) if (states := self._writer.step.states) else None
        self._layer = next((arg for arg in found.site.args.values() if isinstance(arg, AttentionLayer)), None)
        has_receipt = any(spec == TensorSpec(TOKENS, (0,), plan.cache.dtype) for spec in found.site.outputs)
        self._writes = self._layer is not None and has_receipt and "written" not in found.site.args
        self.pages: Pages | None = None
        if self._layer:
            cache = target.attention(found.attention).load(found.site.args["cache"], runtime)
            self.pages = Pages(cache, self._seed, self._writer, capacity)

    def run(self, spans: Spans, checks_neighbours: bool = False) -> list[Rows]:
        """The op's results. If it writes the cache, then also what attention finds there. Then any states."""
        args = self.stage(spans)
        before = {name: arg.to("cpu", copy=True) for name, arg in args.items() if isinstance(arg, Tensor)}
        results = self.call(**args)
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        if strays := [one for one in results if not isinstance(one, Tensor)]:
            raise Failed(f"it gives a {type(strays[0]).__name__} where a tensor is due")
        specs = self._found.site.outputs + (self._found.site.outputs[-1],) * len(results)
        found = [
            _unpadded(one.to("cpu", copy=True), self._tokens(spec, spans))
            for one, spec in zip(results, specs, strict=False)
        ]
        for name, arg in before.items():
            if not has_same_bits(args[name].cpu(), arg):
                raise Failed(f"it changes its argument {name}")
        if self._writes and self.pages and self._layer:
            # What a token finds there also depends on where its chunk began, for the rest was written without the op.
            tokens = [(*token, span.first) for span in spans for token in steps.tokens_of((span,))]
            found.append(Rows(self.pages.attend(self._layer, spans), tokens))
            if checks_neighbours:
                self.pages.assert_free_blocks_zero()
        return found + (self.slots.written() if self.slots else [])

    def stage(self, spans: Spans) -> dict[str, Any]:
        """Make the step current, and give the op's arguments."""
        if self.pages:
            self.pages.prepare(spans, with_step=not self._writes, free_value=0 if self._writes else torch.nan)
        else:
            states = self.slots.prepare(spans, len(self._padding(spans))) if self.slots else None
            self._writer.write(spans, scattered(spans, self._found.plan.cache.block_size, self._seed), states)
        if group := self._group:
            group.num_tokens = self._writer.step.num_tokens
        args: dict[str, Any] = {}
        for name, arg in self._found.node.kwargs.items():
            if name == "a_log":  # from heads that hardly forget, in which an error lasts, to those that do at once
                args[name] = torch.linspace(-5, 1, self._found.site.args[name].shape[0], device=self._device)
            elif not isinstance(arg, fx.Node):
                args[name] = self.constant(self._found.site.args[name])
            elif arg.target in _OBJECTS:
                objects = vars(self._writer.step) | {"cache": self.pages and self.pages.cache, "group": group}
                args[name] = objects[str(arg.target)]
            else:
                value = self._activation(name, arg, spans)
                is_dense = name == "scales" or source_of(arg).target is ops.route
                args[name] = value.to(self._device) if is_dense else steps.guarded(value, self._device)
        return args

    def constant(self, arg: Any) -> Any:
        if not isinstance(arg, Weight):
            return arg
        if isinstance(arg, LoraTable) and arg not in self._weights:
            self._weights[arg] = _random_adapters(arg, self._found.site, self._seed).to(self._device)
        if arg not in self._weights:
            needed: list[Weight] = [arg.weight, arg] if isinstance(arg, InputScale) else [arg]
            is_own = any(needed[0] == one for one in self._found.site.args.values())
            target = self._target if is_own else OnReferences(self._target.planned, self._target.plugins)
            selector = self._found.plan.selector
            loaded = load_weights(
                needed, RandomSource(), lambda one: target.linear(selector.linear(one).chosen), self._runtime
            )
            self._weights = loaded | self._weights
        return self._weights[arg] * arg.factor if isinstance(arg, InputScale) else self._weights[arg]

    def _tokens(self, spec: TensorSpec, spans: Spans) -> list[Token]:
        if spec.rows == LOGIT_ROWS:
            return steps.scored_tokens(spans)
        tokens, group = steps.tokens_of(spans), self._group
        if spec.rows == TOKENS or group is None:
            return tokens + self._padding(spans)
        size = -(-len(tokens) // group.size)
        return [*tokens, *[_PADDING] * group.size][group.rank * size :][:size]

    def _padding(self, spans: Spans) -> list[Token]:
        """An op with state must tell padding from tokens. A lone sequence has none, for such steps are timed."""
        return [_PADDING] * NUM_PADDING_ROWS if self.slots and len(spans) > 1 else []

    def _activation(self, name: str, node: fx.Node, spans: Spans) -> Tensor:
        """On the host. Plain numbers are generated. Codes and choices are worked out from generated numbers."""
        spec, args = node.meta["spec"], self._found.site.args
        tokens, source = self._tokens(spec, spans), source_of(node)
        if self._found.op is ops.lora and name == "slots":  # neighbours differ, and some have no adapter
            return torch.tensor([(seq + at // 3) % (args["a"].shape[0] + 1) - 1 for seq, at in tokens]).int()
        if node.op == "placeholder":
            return getattr(self._writer.step, str(node.target))[: len(tokens)].to("cpu", copy=True)
        if source.target is ops.attention_top_k:
            return steps.random_indices(tokens, spec.width)
        if self._found.op is ops.attention_top_k:
            return on_grid(self._numbers(name, tokens, spec.width)).to(spec.dtype)
        if name in ("codes", "scales") and "codes" in args and (scheme := args.get("scheme")):
            width = args["codes"].width * (2 if scheme.element == "nvfp4" else 1)
            x = self._numbers("codes", tokens, width)
            return ops.quantize(x, scheme, self.on_host(args.get("scale")))[name == "scales"]
        is_derived = any(one.dtype not in ROUNDING for one in output_specs(source))
        if is_derived and isinstance(source.target, ops.Op) and not {"cache", "group"}.intersection(source.kwargs):
            given = {inner: self.on_host(arg) for inner, arg in source.kwargs.items()}
            for inner, arg in given.items():
                if isinstance(arg, fx.Node):
                    given[inner] = self._activation(f"{inner} of {source.name}", arg, spans)
            results = source.target.reference(**given)
            return results if node is source else results[node.args[1]]
        return self._numbers(name, tokens, spec.width).reshape(len(tokens), *spec.row_shape).to(spec.dtype)

    def _numbers(self, name: str, tokens: list[Token], width: int) -> Tensor:
        site, group = self._found.site, self._group
        # Rows of zeros would make every choice a tie, and huge ones would make attention magnify rounding.
        chooses = any(not spec.dtype.is_floating_point and spec.dtype.itemsize > 1 for spec in site.outputs)
        first = next((arg for arg in site.args.values() if isinstance(arg, LinearWeight)), None)
        is_plain = chooses or name.startswith("logits") or (self._layer is not None and not self._writes)
        is_plain = is_plain or bool(first and quantises_for_itself(first)) or self._found.op is ops.encoder_attention
        largest = None if is_plain else 1 if self._layer else 8
        name += f" {group.rank}" if group and name != "residual" else ""
        rows = steps.random_rows(self._seed, name, tokens, width, largest)
        if first and name.split()[0] in ("x", "codes"):
            rows[:, first.in_features :] = 0  # padding
        return held_by_fp8(rows) if "written" in site.args and self._found.plan.cache.fp8 else rows

    def on_host(self, arg: Any) -> Any:
        value = self.constant(arg)
        return value.cpu() if isinstance(value, Tensor) else value


def _random_adapters(table: LoraTable, site: Site, seed: int) -> Tensor:
    """Ranks of every kind, with stale values past them."""
    rank, depth = site.args["a"].shape[2:]
    if table.kind == "ranks":
        ranks = torch.tensor([rank, 1, rank - 2, 0, rank // 2], dtype=table.dtype)
        return ranks.repeat(table.shape[0])[: table.shape[0] * table.shape[1]].view(table.shape)
    summed = rank if table.kind == "b" else 1 if table.target.is_lookup else depth
    return (torch.randn(table.shape, generator=steps.generator(seed, table.kind)) * summed**-0.5).to(table.dtype)


def _unpadded(values: Tensor, tokens: list[Token]) -> Rows:
    count = tokens.count(_PADDING)
    return Rows(values[:-count], tokens[:-count]) if count else Rows(values, tokens)


def rounding_step(plan: Plan, site: Site) -> float:
    """The coarsest that a right kernel may meet at this site."""
    step, args = ROUNDING[plan.cache.dtype], site.args
    if "cache" in args and plan.cache.fp8:
        step = INNER_ROUNDING["fp8"]
    for weight in args.values():
        if isinstance(weight, LinearWeight):
            step = max(step, weight_step(weight, plan.selector.linear(weight).chosen))
    return step * (2 if site.op == ops.experts.name else 1)


def quantises_for_itself(weight: LinearWeight) -> bool:
    """Experts may scale each row in place of the static scale, which is the same only for rows that suit that scale."""
    inputs = weight.scheme and weight.scheme.activations
    return bool(weight.num_experts and inputs and inputs.has_static_scale)


def weight_step(weight: LinearWeight, kernel: LinearKernel) -> float:
    scheme = kernel.consumes(weight)
    if scheme and weight.num_experts:
        return max(INNER_ROUNDING[scheme.element], INNER_ROUNDING["fp8"])
    if scheme and scheme.element == "fp8":
        return max(ROUNDING[weight.dtype], FP8_ACCUMULATOR)
    # Beside integer weights, a kernel may round 16-bit activations to 8 bits.
    may_round = (
        weight.scheme and (kernel.rounds_inputs or "int" in weight.scheme.element) and weight.dtype.itemsize == 2
    )
    return INNER_ROUNDING["int8"] if may_round and not scheme else ROUNDING[weight.dtype]


def describe_site(site: Site) -> str:
    args = ", ".join(f"{name}={_brief(arg)}" for name, arg in site.args.items() if name not in _OBJECTS)
    return f"{site.op}({args})"


def _brief(arg: Any) -> str:
    match arg:
        case TensorSpec():
            return f"{_type(arg)}[{', '.join(map(str, (arg.rows, *arg.row_shape)))}]"
        case Parameter():
            return f"{_type(arg)}{list(arg.shape)}"
        case LinearWeight():
            return describe_weight(arg)
        case HeadWeight() | InputScale() | Constant():
            return type(arg).__name__
    return repr(arg)


def describe_weight(weight: LinearWeight) -> str:
    shape = [*[weight.num_experts] * bool(weight.num_experts), "+".join(map(str, weight.widths)), weight.in_features]
    scheme = f" as {weight.scheme}" if weight.scheme else ""
    return f"{_type(weight)}[{', '.join(map(str, shape))}]{scheme}{' with a bias' * weight.has_bias}"


def _type(described: Any) -> str:
    return str(described.dtype).removeprefix("torch.")
