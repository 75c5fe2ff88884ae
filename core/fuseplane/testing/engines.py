"""Whole engines. What one generates, the same plan on reference kernels scores, so a near tie changes nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend.limits import BUCKET_SCORED_TOKENS
from fuseplane.compiler.lower import LoweringReport
from fuseplane.compiler.plan import Plan
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.llm import LLM
from fuseplane.outputs import Logprobs, RequestOutput
from fuseplane.reference.linear import calibrated_activations
from fuseplane.sampling_params import SamplingParams
from fuseplane.testing import layers
from fuseplane.testing.cases import FAMILIES, MAX_TOKENS, Case
from fuseplane.testing.outcome import Details, Skipped
from fuseplane.testing.subject import Subject, Variation, fusing
from fuseplane.testing.trials import run_trials
from fuseplane.worker.harness import Failed, steps
from fuseplane.worker.harness.compare import assert_same_bits
from fuseplane.worker.harness.steps import Span, Spans
from fuseplane.worker.runner import Runner

# As requests, a span is a prompt that ends at its first position, and a token for each of its positions.
ALONE = steps.spans_of((2, 4))
TOGETHER = steps.spans_of((14, 18), (4, 6), (0, 3))
MANY = steps.spans_of((43, 52), (14, 35), (4, 6), (0, 3), (30, 36))
SMALL_STEPS = {"max_num_batched_tokens": 32, "max_num_seqs": 4}  # prompts are chunked, and little is captured
# The error of a row of logits, as a share of their spread. Where activations are quantised, any other rounding
# changes all later codes. The reference in float16 is then this far from itself in bfloat16, on average and at worst:
# int8 0.04 and 0.08, FP8 0.11 and 0.22, NVFP4 0.32 and 0.56. So there it bounds the mean, and twice it bounds each row.
_TOLERANCES = {"float32": 2e-3, "float16": 0.015, "bfloat16": 0.06, "int8": 0.08, "fp8": 0.16, "nvfp4": 0.45}


def describe(spans: Spans) -> str:
    return "requests: " + ", ".join(f"{first + 1} prompt tokens and {end - first} more" for _, first, end in spans)


@contextmanager
def engine(subject: Subject, case: Case, **settings: Any) -> Iterator[LLM]:
    defaults = {"num_gpu_blocks_override": 64, "max_logprobs": 1 << 20, "swap_space": 0.05, "worker_timeout": 120}
    given: dict[str, Any] = subject.engine_settings(case) | defaults | {"enable_prefix_caching": False}
    with LLM(**given | settings) as llm:
        require_compiled(llm.engine.local.lowering)
        if isinstance(runner := llm.engine.local.runner, Runner) and runner.step.states:
            # Values near 1 show a state that was never written. After NaN, the engine would compute it again.
            runner.step.states.pool.fill_(0x3F)
        step = llm.engine.step

        def reported_step() -> Any:
            subject.progress()
            return step()

        llm.engine.step = reported_step  # type: ignore[method-assign]
        yield llm


def require_compiled(report: LoweringReport) -> None:
    """The engine goes on without a piece that fails to build, and its results would hide that."""
    for piece, reason in report.failures.items():
        raise Failed(f"the plan gives {piece} to Inductor, and it was not compiled: {reason}")


def compare_engine(
    subject: Subject,
    case: Case,
    settings: dict[str, Any],
    tried: Sequence[Spans] | None = None,
    scores_prompts: bool = True,
    tolerance: float | None = None,
    scores_outputs: bool = True,
) -> Details:
    if case.may_quantise_activations:  # so coarse a rounding would give many tokens other experts
        case = replace(case, picks_experts=False)
    if case.may_quantise_activations or case.dtype != "float32":  # and even 16 bits, other positions to attend to
        case = replace(case, picks_tokens=False)
    shown = ", ".join(f"{name}={value}" for name, value in settings.items())
    title = f"{case} of {case.num_layers} layer{'s' * (case.num_layers > 1)}\nwith {shown}"
    tried = tried or subject.effort([TOGETHER], [ALONE, MANY], [ALONE, MANY])
    subject.trying(title)
    with engine(subject, case, **settings) as ours, engine(subject, case, emulate=True, optimization_level=0) as theirs:
        plan = ours.engine.local.plan

        def trial(spans: Spans) -> None:
            errors = _errors(ours, theirs, spans, scores_prompts, scores_outputs)
            _judge(errors, tolerance or tolerance_for(case, plan), case, plan)

        ran, stats = run_trials(subject, title, trial, tried, describe, most_cuts=12), ours.get_stats()
    if stats.num_held_blocks:
        raise Failed(f"{stats.num_held_blocks} blocks are still held after the requests have ended")
    counts = {"preemptions": stats.preemptions, "swaps": stats.swaps, "prefix_hit_tokens": stats.prefix_hit_tokens}
    return {"inputs": 1, "steps": stats.num_steps, "batches": ran} | counts


def _quantised_to(plan: Plan) -> set[str]:
    """The elements that activations or the cache are rounded to. A kernel that runs weight-only adds none."""
    weights = (one for one in plan.linear_weights if not plan.weight_only_kernel(one))
    elements: set[str] = {scheme.element for weight in weights if (scheme := calibrated_activations(weight))}
    return elements | {"fp8"} if plan.cache.fp8 else elements


def tolerance_for(case: Case, plan: Plan) -> float:
    # A kernel may multiply integer weights by activations that it rounds to int8 itself.
    kinds = {case.dtype, *_quantised_to(plan), *["int8"] * case.scheme.startswith("int")}
    return max(_TOLERANCES.get(kind, 0) for kind in kinds)


def _errors(
    ours: LLM, theirs: LLM, spans: Spans, scores_prompts: bool, scores_outputs: bool
) -> list[tuple[float, str]]:
    """At each position, with its name."""
    size = ours.engine.model.config.vocab_size
    scoring = {"logprobs": size if scores_outputs else None, "prompt_logprobs": size if scores_prompts else None}
    wanted = [greedy(end - first, **scoring) for _, first, end in spans]
    outputs = generate(ours, _prompts(spans, size), wanted)
    texts = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    truths = generate(theirs, texts, greedy(1, prompt_logprobs=size))
    errors: list[tuple[float, str]] = []
    for span, output, text, truth in zip(spans, outputs, texts, truths, strict=True):
        if len(text) != span.end + 1:
            raise Failed(f"request {span.seq} has {len(text) - span.first - 1} new tokens, not {span.end - span.first}")
        expected = logprob_table(truth.prompt_logprobs, size)
        off, spread = torch.zeros(len(expected)), expected.std(1)
        # How far each chosen token is from the best, which a sampler that is right keeps within a few errors.
        gaps = expected.amax(1) - expected.gather(1, torch.tensor(text[1:])[:, None])[:, 0]
        off[span.first :] = gaps[span.first :] / spread[span.first :] / 5
        if scores_outputs:
            first = 0 if scores_prompts else span.first
            actual = logprob_table([*(output.prompt_logprobs or ()), *(output.outputs[0].logprobs or ())], size)
            if actual.shape != expected[first:].shape:
                raise Failed(f"request {span.seq} has {len(actual)} rows of logprobs, not {len(expected) - first}")
            off[first:] = off[first:].maximum((actual - expected[first:]).square().mean(1).sqrt() / spread[first:])
        places = (f"position {position} of request {span.seq}" for position in range(len(off)))
        errors += zip(off.nan_to_num(torch.inf, torch.inf).tolist(), places, strict=True)
    return errors


def _judge(errors: list[tuple[float, str]], tolerance: float, case: Case, plan: Plan) -> None:
    # Rounding may give a token another expert, and then its logits are far from the reference's.
    has_experts = any(weight.num_experts for weight in plan.linear_weights)
    excused = 1 + len(errors) // 6 if has_experts and case.picks_experts else 0
    is_coarse = bool(_quantised_to(plan))
    limit = tolerance * (1 + is_coarse)
    wrong = [one for one in errors if one[0] > limit]
    if len(wrong) > excused or any(error == torch.inf for error, _ in wrong):
        raise Failed(
            f"the logits or the token chosen after {wrong[0][1]} are off by {wrong[0][0]:.3g} of the logits' spread, "
            f"where {limit:g} is allowed; {len(wrong)} of {len(errors)} positions are wrong"
        )
    if is_coarse and (mean := fmean(error for error, _ in errors)) > tolerance:
        raise Failed(f"the logits are off on average by {mean:.3g} of their spread, where {tolerance:g} is allowed")


def _prompts(spans: Spans, vocab_size: int) -> list[list[int]]:
    return [[steps.token_id((seq, at), vocab_size) for at in range(first + 1)] for seq, first, _ in spans]


def greedy(max_tokens: int, **scoring: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **scoring)


def generate(llm: LLM, prompts: list[list[int]], params: SamplingParams | list[SamplingParams]) -> list[RequestOutput]:
    given: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(given, params, use_tqdm=False)


def logprob_table(rows: Sequence[Logprobs | None] | None, size: int) -> Tensor:
    found = [[row[token].logprob if token in row else torch.nan for token in range(size)] for row in rows or () if row]
    return torch.tensor(found).view(-1, size)


def all_fusions(subject: Subject, **compilation: Any) -> dict[str, Any]:
    flags = tuple(flag for flag in subject.flags if flag not in subject.collective_flags)
    return fusing(flags, **compilation) | SMALL_STEPS


def usual_case(subject: Subject, case: Case) -> Case:
    """In the first type that the platform takes."""
    cases = [replace(subject.sized(case), dtype=dtype, num_layers=2) for dtype in (case.dtype, "float16", "float32")]
    if (found := next((one for one in cases if subject.plan(one, Variation())), None)) is None:
        raise Skipped(f"the platform's settings rule out {cases[0]}: {subject.refusals[cases[0]]}")
    return found


def check_model(subject: Subject, case: Case) -> Details:
    """With every fusion that the platform has. A quantised one is first compared layer by layer."""
    case, settings = usual_case(subject, case), all_fusions(subject)
    case = case if case.family in FAMILIES else replace(case, num_layers=1)
    plan = subject.plan(case, Variation())
    if plan is None or subject.device.buckets or not any(weight.scheme for weight in plan.linear_weights):
        return compare_engine(subject, case, settings)
    given = EngineSettings(**subject.engine_settings(case) | settings)
    tried = layers.PROMPTS if subject.is_emulated else layers.PROMPTS_THEN_DECODING
    try:
        kernels = layers.compare_layers(given, tried, subject.settings.seed, lambda at: subject.trying(f"{case}\n{at}"))
    except Failed as error:
        raise Failed(f"{error}\nin {case}") from None
    # The whole engine is a far looser check of the same kernels, and on an emulator as slow.
    details = {"inputs": 1, "steps": len(tried)} if subject.is_emulated else compare_engine(subject, case, settings)
    return details | {"kernels": sorted(kernels)}


def check_level(subject: Subject, level: int) -> Details:
    """With only the level's own settings. Without logprobs the engine may overlap its steps, so that runs too."""
    case, settings = usual_case(subject, Case("Qwen3")), {"optimization_level": level} | SMALL_STEPS
    details = compare_engine(subject, case, settings)
    if subject.is_emulated:
        return details
    return compare_engine(subject, case, settings, [MANY], scores_prompts=False, scores_outputs=False)


def check_capture(subject: Subject, mode: str) -> Details:
    """Lengths, tables, the number of sequences and the choice of experts all change after the step is captured."""
    families = subject.effort(["Llama"], ["Llama", "DeepseekV3"], ["Llama", "DeepseekV3", "GptOss"])
    cases, settings = (usual_case(subject, Case(one)) for one in families), all_fusions(subject, cudagraph_mode=mode)
    # A size may be captured by its first step, so each must come again.
    tried = subject.effort([ALONE, TOGETHER], [ALONE, MANY], [ALONE, MANY])
    try:
        found = [compare_engine(subject, case, settings, tried) for case in cases]
    except SettingsError as error:
        raise Skipped(str(error)) from None
    return {"inputs": len(found), "steps": sum(one["steps"] for one in found)}


def check_prompt_logprobs(subject: Subject) -> Details:
    """Of prompts that are cut into chunks, beside others that decode."""
    settings = all_fusions(subject) | {"max_num_batched_tokens": 8}
    return compare_engine(subject, usual_case(subject, Case("Llama", dtype="float16")), settings)


def check_preemption(subject: Subject, mode: str) -> Details:
    """The prompts fit the cache together, and their continuations do not."""
    case = usual_case(subject, Case("Llama", dtype="float16"))
    settings = all_fusions(subject) | {"num_gpu_blocks_override": 3, "preemption_mode": mode}
    size = case.block_size
    chunks = size // BUCKET_SCORED_TOKENS  # of the second prompt, at most. The first request must outlast them
    tried = [steps.spans_of((size - 3, size + 3 + chunks), (size - 2, size + 3))]
    try:
        details = compare_engine(subject, case, settings, tried)
    except SettingsError as error:
        raise Skipped(str(error)) from None
    if not details["swaps" if mode == "swap" else "preemptions"]:
        raise Failed(f"in a cache of 3 blocks, no request was preempted by {mode}")
    return details


def check_window(subject: Subject) -> Details:
    """The request needs five blocks and the cache has four, so it ends only if the window frees some.

    One of Qwen2's layers has the window, which frees blocks only in a cache group of its own. All of Mistral's have it.
    """
    cases = [usual_case(subject, Case(family, dtype="float16")) for family in ("Qwen2", "Mistral")]
    plan = subject.plan(cases[0], Variation())
    cases = cases[0 if plan and len(plan.selector.attention) > 1 else 1 :][: subject.effort(1, 2, 2)]
    settings = all_fusions(subject) | {"num_gpu_blocks_override": 4}
    if (full := 4 * cases[0].block_size) >= MAX_TOKENS:
        raise Skipped("five of the platform's blocks are longer than a generated model's context")
    tried = [steps.spans_of((full - 1, full + 3) if subject.is_emulated else (full - 20, full + 12))]
    ran = sum(compare_engine(subject, case, settings, tried)["steps"] for case in cases)
    return {"inputs": len(cases), "steps": ran}


def check_state(subject: Subject) -> Details:
    """A prompt leaves a snapshot after two blocks, inside a chunk. Two requests then start from it, in one step.

    Where the platform captures steps, they are captured, and so padded.
    """
    captures = subject.plugins.first("fuseplane_capture", subject.device) is not None
    settings = all_fusions(subject, **{"cudagraph_mode": "FULL_AND_PIECEWISE"} if captures else {})
    settings |= {"enable_prefix_caching": True, "max_num_batched_tokens": 24}
    case = usual_case(subject, Case("Qwen3_5", dtype="float16"))
    two = 2 * case.block_size
    tried = [(Span(0, two + 10, two + 12),), (Span(0, two, two + 3), Span(0, two + 1, two + 3), Span(1, 2, 5))]
    details = compare_engine(subject, case, settings, tried, scores_prompts=False)
    if (count := details["prefix_hit_tokens"]) != 2 * two:
        raise Failed(f"two requests share {two} tokens with an earlier one, and {count} came from the prefix cache")
    return details


def check_batch_invariance(subject: Subject) -> Details:
    """In that mode the logits are right, and the same bits for a request that runs alone."""
    case = usual_case(subject, Case("Qwen3"))
    settings = all_fusions(subject) | {"batch_invariant": True, "max_num_batched_tokens": 16}

    def trial(spans: Spans) -> None:
        size = llm.engine.model.config.vocab_size
        wanted = [greedy(end - first, logprobs=size) for _, first, end in spans]
        together = generate(llm, _prompts(spans, size), wanted)
        for span, prompt, params, output in zip(spans, _prompts(spans, size), wanted, together, strict=True):
            (alone,) = generate(llm, [prompt], [params])
            tables = (logprob_table(one.outputs[0].logprobs, size) for one in (output, alone))
            assert_same_bits(f"beside the others, the table of request {span.seq}'s logprobs", *tables)

    try:
        details = compare_engine(subject, case, settings)
    except SettingsError as error:
        raise Skipped(str(error)) from None
    with engine(subject, case, **settings) as llm:
        tried = subject.effort([TOGETHER], [MANY], [MANY])
        run_trials(subject, f"{case} with batch_invariant", trial, tried, describe, most_cuts=12)
    return details


def check_two_ranks(subject: Subject, case: Case) -> Details:
    subject.require_two_devices()
    return compare_engine(subject, usual_case(subject, case), all_fusions(subject) | {"tensor_parallel_size": 2})
