"""One op at a time against its reference: on a kernel, through Inductor, or as a collective of the group."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuseplane import ops
from fuseplane.backend import Call, Kernel, LinearWeight, Program, Runtime, Slot
from fuseplane.compiler.lower import Lowering
from fuseplane.compiler.selection import INDUCTOR
from fuseplane.testing.cases import DTYPES, MAX_TOKENS, Case
from fuseplane.testing.engines import require_compiled, usual_case
from fuseplane.testing.outcome import Details, Skipped
from fuseplane.testing.search import Found, find_sites, sites_in, varied
from fuseplane.testing.subject import Subject, Variation, host_runtime, plan_for
from fuseplane.testing.trials import run_trials, same_in_any_step, usual_steps
from fuseplane.worker.harness import Failed, steps
from fuseplane.worker.harness.compare import ROUNDING, assert_agree, assert_close, assert_same_bits
from fuseplane.worker.harness.rig import Rig, rounding_step
from fuseplane.worker.harness.states import EVERY_WAY
from fuseplane.worker.harness.steps import Rows, Span, Spans, StepWriter


def check_kernel(subject: Subject, kernel: Kernel, invariance: bool = False) -> Details:
    sites = find_sites(subject, kernel)
    if sites[0].variation.num_ranks > 1:
        subject.require_two_ranks()
    if invariance:
        sites = [one for one in sites if _stands_on_invariants(one)] or sites
    if subject.is_emulated:
        sites = [one for one in sites if one.case.size != "wide"] or sites[:1]
    count = subject.effort(1, 2, 6) if invariance else subject.effort(3, 8, 20)
    chosen = sorted(varied(sites, Found.features, count), key=lambda one: one.case.order)
    if subject.group:  # ranks' sites differ, as in which has the bias, and they must choose alike
        places = subject.group.share(" ".join(str(sites.index(one)) for one in chosen))
        chosen = [sites[int(place)] for place in places.split()]
    ran = sum(compare_site(subject, one, kernel, one is chosen[-1], invariance) for one in chosen)
    return {"inputs": len(chosen), "steps": ran}


def compare_site(subject: Subject, found: Found, kernel: Kernel, is_last: bool, invariance: bool = False) -> int:
    def allows(spans: Spans) -> bool:
        return found.tokens[0] <= len(steps.tokens_of(spans)) <= found.tokens[1]

    title, tried = str(found), usual_steps(subject, is_last)[2 * invariance :]
    if "states" in found.site.args and (is_last or not subject.is_emulated):
        tried.append(steps.spans_of((3, 23), (9, 10)) if invariance and subject.is_emulated else EVERY_WAY)
    tried = list(filter(allows, tried)) or [steps.spans_of((0, min(found.tokens[0] + 2, found.tokens[1], MAX_TOKENS)))]
    subject.trying(title)
    with subject.runtime(batch_invariant=invariance) as runtime:
        ours = found.rig(subject, kernel, runtime, subject.target)
        if invariance:
            return run_trials(subject, title, partial(_compare_parts, ours, found, allows), tried, allows=allows)
        # The reference runs on the host, unless it has collectives, which reach only the device.
        beside = Runtime(runtime.device) if "group" in found.site.args else host_runtime(runtime)
        trial = partial(_compare, ours, found.rig(subject, kernel, beside, subject.references), found)
        return run_trials(subject, title, trial, tried, allows=allows)


def _compare(ours: Rig, theirs: Rig, found: Found, spans: Spans) -> None:
    actual, expected = ([rows.values for rows in rig.run(spans, rig is ours)] for rig in (ours, theirs))
    for one, spec in zip(expected, found.site.outputs, strict=False):
        if (one.shape[1:], one.dtype) != (spec.row_shape, spec.dtype):
            raise Failed(f"the op's reference gives {list(one.shape)} {one.dtype}, and its shape rule gives {spec}")
    scheme, scale = found.site.args.get("scheme"), theirs.on_host(found.site.args.get("scale"))
    assert_agree(actual, expected, rounding_step(found.plan, found.site), scheme, scale)


def _compare_parts(ours: Rig, found: Found, allows: Callable[[Spans], bool], whole: Spans) -> None:
    def run(part: Spans) -> Sequence[Rows]:
        if ours.slots:  # a later chunk starts from the state that the kernel leaves after the tokens before it
            firsts, ours.slots.carried = {seq: first for seq, first, _ in whole}, ()
            if before := tuple(Span(seq, firsts[seq], first) for seq, first, _ in part if first > firsts[seq]):
                ours.slots.carried = ours.run(before)[len(found.site.outputs) :]
        results = ours.run(part)
        # What attention finds in the cache counts only if attention is itself invariant.
        return results[: len(found.site.outputs)] if ours.pages and not found.attention.is_invariant else results

    is_never_chunked = "sequences" in found.site.args and not ours.slots  # an encoder's
    same_in_any_step(run, lambda part: allows(part) and (not is_never_chunked or set(part) <= set(whole)))(whole)


def _stands_on_invariants(found: Found) -> bool:
    selector, args = found.plan.selector, found.site.args
    weights = [arg for arg in args.values() if isinstance(arg, LinearWeight)]
    if "written" in args and not found.attention.is_invariant:
        return False
    return all(selector.linear(weight).chosen.is_invariant for weight in weights)


def check_piece(subject: Subject) -> Details:
    """One piece through Inductor: the quickest way to learn whether it builds, links, loads and runs here."""
    if subject.plugins.first("fuseplane_compiler", subject.device) is None:
        raise Skipped("the platform offers no compiler on this machine, so its kernels run every op")
    case = usual_case(subject, Case("Llama"))
    site = next(sites_in(subject, case, Variation(), ops.silu_and_mul.name)).site
    subject.trying(title := f"{site.op} through Inductor\nin {case}")
    settings = {"optimization_level": 1, "compilation_config": {"custom_ops": ["all", f"-{site.op}"]}}
    plan = plan_for(subject.engine_settings(case) | settings, subject.plugins, subject.device)
    source, result = Slot(site.args["x"]), Slot(site.outputs[0])
    call = Call(site, INDUCTOR, ops.silu_and_mul.reference, {"x": source}, {}, (result,), False, ())

    def trial(spans: Spans) -> None:
        x = steps.random_rows(subject.settings.seed, "x", steps.tokens_of(spans), source.spec.width, 8)
        x = x.to(source.spec.dtype)
        (actual,) = compiled({source: x.to(device)})
        assert_agree([actual.cpu()], [ops.silu_and_mul(x)], ROUNDING[x.dtype])

    with subject.runtime() as runtime:
        device, lowering = runtime.device.torch_device, Lowering(plan)
        step, cache = StepWriter(plan.cache, runtime).step, plan.new_cache(runtime)
        (compiled,) = lowering.lower(Program(step, {}, (call,), (result,), cache)).calls
        require_compiled(lowering.report)
        ran = run_trials(subject, title, trial, usual_steps(subject, is_last=True))
    return {"inputs": 1, "steps": ran, "from_the_cache": bool(lowering.report.num_loaded)}


def check_group(subject: Subject) -> Details:
    """The references of the collective ops use the group, so it is compared with sums that each rank works out."""
    group = subject.require_two_ranks()

    def trial(spans: Spans) -> None:
        for dtype in (getattr(torch, name) for name in DTYPES):
            tokens = steps.tokens_of(spans)
            parts = torch.stack([steps.random_rows(subject.settings.seed, str(rank), tokens, 72) for rank in range(2)])
            parts = parts.to(dtype)
            own, total = parts[group.rank].to(runtime.device.torch_device, copy=True), parts.float().sum(0).to(dtype)
            assert_close("all_reduce", group.all_reduce(own).cpu(), total, ROUNDING[dtype])
            assert_same_bits("all_gather", group.all_gather(own).cpu(), parts)
            scattered = group.reduce_scatter(torch.stack((own, -own))).cpu()
            assert_close("reduce_scatter", scattered, -total if group.rank else total, ROUNDING[dtype])
            assert_same_bits("start_broadcast", group.start_broadcast(own, 1)().cpu(), parts[1])
            reduced = group.start_reduce(own, 0)().cpu()
            assert_close("start_reduce", total if group.rank else reduced, total, ROUNDING[dtype])
            if not torch.equal(own.cpu(), parts[group.rank]):
                raise Failed("a collective changes its argument")

    with subject.runtime() as runtime:
        ran = run_trials(subject, "rows of 72 values", trial, usual_steps(subject, is_last=True))
    return {"inputs": len(DTYPES), "steps": ran}
