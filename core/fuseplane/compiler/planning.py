"""Making a plan: trace the model, resolve the settings, choose the kernels, and fuse for each token range."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import fx

from fuseplane import ops
from fuseplane.backend import AttentionLayer, CacheSpec, Device, Fusion, LinearWeight, Placement, Setup, StateLayer
from fuseplane.compiler import passes, whole_step
from fuseplane.compiler.dump import Dump
from fuseplane.compiler.eligibility import Eligibility, TokenBounds
from fuseplane.compiler.emulation import emulated
from fuseplane.compiler.fusion_report import SiteReport
from fuseplane.compiler.fusions import CORE_FUSIONS
from fuseplane.compiler.invariance import resolve_invariance
from fuseplane.compiler.patterns import Match, find
from fuseplane.compiler.pipeline import cut_stage
from fuseplane.compiler.plan import Plan, RangePlan
from fuseplane.compiler.resolve import resolve
from fuseplane.compiler.rewrite import rewrite
from fuseplane.compiler.selection import Selector, check_op_names
from fuseplane.compiler.target import Target
from fuseplane.compiler.trace import trace
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError
from fuseplane.graph import arguments_of, calls_of, copy_graph, describe, number_parts, op_nodes
from fuseplane.loading.description import ModelDescription
from fuseplane.models.config import TransformersConfig
from fuseplane.plugins import Plugins
from fuseplane.reference.linear import calibrated_activations


def make_plan(
    model: ModelDescription, given: EngineSettings, plugins: Plugins, device: Device, every_site: bool = False
) -> Plan:
    """With `every_site`, the fusion report also has the sites of fusions that are off, which take time to find."""
    if device.placement == Placement() or device.placement.size != given.tensor_parallel_size:
        device = replace(device, placement=Placement.of(given))  # rank 0 of one host stands for all
    whole_step.refuse_settings(given, model, device)
    dump = Dump(given.compilation_config.debug_dump_path, "all_tokens")
    graph = trace(model, device.placement, ["hidden_states"] if given.enable_return_hidden_states else [])
    dump("traced", graph)

    known = (*CORE_FUSIONS, *plugins.collect("fuseplane_passes", device))
    cells = plugins.collect("fuseplane_fusion_support", device)
    schemes = frozenset(weight.scheme for weight in arguments_of(graph, LinearWeight) if weight.scheme)
    latent_size = next((layer.latent_size for layer in arguments_of(graph, AttentionLayer) if not layer.top_k), None)
    setup = Setup(given, model.dtype, getattr(model.config, "hidden_size", None), schemes, latent_size)
    is_traced = _is_traced(model, graph, device)
    setup, origins = resolve(setup, model, plugins, device, known, cells, is_traced)
    settings, eligibility = setup.settings, Eligibility(setup, origins, known, cells, device.platform)
    cache = CacheSpec(
        layers=tuple(arguments_of(graph, AttentionLayer)),
        dtype=model.dtype,
        block_size=settings.block_size,
        max_tokens=settings.max_num_batched_tokens,
        max_seqs=settings.max_num_seqs,
        max_context=model.max_context,
        fp8=settings.kv_cache_dtype != "auto",
        state_layers=tuple(arguments_of(graph, StateLayer)),
    )
    if not (cache.layers or model.config.is_encoder):
        raise CheckpointError(f"{model.files.name} has no attention layer; choose a model with at least one")
    selector, stage = Selector(plugins, device, cache, settings), None
    if device.placement.pipeline.size > 1:
        graph, stage = cut_stage(graph, settings, selector)
        cache = selector.groups.whole
    passes.cache_mla(graph, lambda node: selector.attention[selector.group_of(node)].chosen.expands_latents)
    passes.take_rows_before_norm(graph)
    if settings.enable_lora:
        from fuseplane.compiler.lora import insert_lora

        insert_lora(graph, settings)
    dump("reordered", graph)
    check_op_names(settings.compilation_config, graph)

    on = [fusion for fusion in known if getattr(settings.compilation_config.pass_config, fusion.flag, False)]
    _prepare_inputs(graph, selector, aligns=any(fusion.needs.aligned_inputs for fusion in on))
    dump("padded_and_quantised", graph)
    found = [match for fusion in (known if every_site else on) for match in find(graph, fusion)]
    missed = _weight_only_sites(graph, known, selector) if every_site else []
    active = [fusion for fusion in on if not eligibility.flag_refusal(fusion.flag)]
    token_ranges = eligibility.token_ranges({one.fusion for one in found}.intersection(active))
    writing = (one for one in found if eligibility.may_choose_attention(one.fusion))
    allowed = (one for one in writing if not eligibility.refusal(one, token_ranges[0]))
    selector.prefer_outputs({one.parameters["scheme"].variant for one in allowed})

    ranges, order = [], [fusion.flag for fusion in known]
    for tokens in token_ranges:
        fused = copy_graph(graph) if every_site or tokens != token_ranges[-1] else graph
        dump = Dump(settings.compilation_config.debug_dump_path, "tokens_{}-{}".format(*tokens))
        sites = rewrite(fused, active, selector, tokens, _refusal(eligibility, tokens, graph, found), found, dump)
        passes.drop_unread_gathers(fused)
        dump("final", fused)
        for one, reason in missed:
            names = tuple(part.op for part in sorted(one.parts))
            sites.append(SiteReport(one.fusion.flag, one.layer, tokens, "declined", None, reason, names))
        ranges.append(RangePlan(tokens, fused, sorted(sites, key=lambda site: order.index(site.fusion))))
    unfused, target = graph if every_site else None, Target(device, plugins)
    plan = Plan(settings, origins, cache, selector, eligibility, ranges, unfused, target, is_traced, stage)
    whole_step.refuse_plan(plan, given)
    return resolve_invariance(emulated(plan, settings.emulate))


def _is_traced(model: ModelDescription, graph: fx.Graph, device: Device) -> bool:
    """Whether the graph is fused and captured. In host memory, PyTorch's calls can run between the captured parts."""
    if not isinstance(model.config, TransformersConfig):
        return model.architecture.is_traced
    is_split = bool(calls_of(graph, ops.attention))  # or else the whole module is one op
    return is_split and (device.has_host_tensors or not any(op.is_opaque for _, op in op_nodes(graph)))


def _prepare_inputs(graph: fx.Graph, selector: Selector, aligns: bool) -> None:
    def input_width(weight: LinearWeight) -> int:
        kernel = selector.linear(weight).chosen
        return max(kernel.input_width(weight), kernel.aligned_width(weight) if aligns else 0)

    passes.insert_padding(graph, input_width)
    passes.insert_quantization(graph, lambda weight: selector.linear(weight).chosen.consumes(weight))
    number_parts(graph)


def _refusal(
    eligibility: Eligibility, tokens: TokenBounds, graph: fx.Graph, found: Sequence[Match]
) -> Callable[[Match], str | None]:
    """Why a site may not be tried in this range. A fusion that needs every call of an op takes all or none."""
    partial = {}
    for flag, name in {(one.fusion.flag, name) for one in found if (name := one.fusion.needs.every_call_of)}:
        allowed = (one for one in found if one.fusion.flag == flag and not eligibility.refusal(one, tokens))
        taken = {node for one in allowed for node in one.calls}
        if left := next((node for node, op in op_nodes(graph) if op.name == name and node not in taken), None):
            partial[flag] = f"the {name} of layer {left.meta['layer']} cannot be rewritten, so none is"
    return lambda match: eligibility.refusal(match, tokens) or partial.get(match.fusion.flag)


def _weight_only_sites(graph: fx.Graph, fusions: Sequence[Fusion], selector: Selector) -> list[tuple[Match, str]]:
    """The sites that there would be, if every kernel quantised its input as the checkpoint was calibrated to."""
    calibrated = copy_graph(graph)
    passes.insert_quantization(calibrated, calibrated_activations)
    added = (node.kwargs for node in calls_of(calibrated, ops.quantized_linear) if "parts" not in node.meta)
    reasons = {args["codes"]: selector.why_weight_only(describe(args["weight"])) for args in added}
    number_parts(calibrated)
    sites: dict[tuple[str, fx.Node], Match] = {}  # the first form of each
    for one in (one for fusion in fusions if reasons for one in find(calibrated, fusion)):
        codes = next((node for node in one.results if node in reasons), None)
        # A fusion of the "16" variant has a form without the quantisation, which the report already holds.
        if codes and one.fusion.variant(one.parameters) != "16":
            sites.setdefault((one.fusion.flag, codes), one)
    return [(one, reasons[codes]) for (_, codes), one in sites.items()]
