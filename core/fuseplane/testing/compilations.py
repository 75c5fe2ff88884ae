"""That a device which compiles whole steps has compiled all that it needs before its first request."""

from typing import Any, cast

from fuseplane.sampling_params import SamplingParams
from fuseplane.testing.cases import Case
from fuseplane.testing.engines import SMALL_STEPS, engine, generate, greedy, usual_case
from fuseplane.testing.outcome import Details
from fuseplane.testing.subject import Subject, Variation
from fuseplane.worker.harness import Failed
from fuseplane.worker.harness.steps import VOCAB_SIZE, token_id

_SAMPLING: dict[str, dict[str, Any]] = {
    "top-k, top-p and a seed": {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    "penalties and a logit bias": {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {1: 2}},
    "a mask": {"allowed_token_ids": [3, 4]},
    "logprobs": {"logprobs": 3, "prompt_logprobs": 3},
    "forks, which copy blocks": {"n": 3},
}


def check_compilations(subject: Subject) -> Details:
    case = usual_case(subject, Case("Llama"))
    plan = subject.plan(case, Variation())
    assert plan and plan.step_shapes
    size, longest, most = case.block_size, plan.step_shapes.max_context, SMALL_STEPS["max_num_seqs"]
    num_blocks = max(-(-longest // size), 2)
    rounds: dict[str, tuple[list[int], SamplingParams]] = {}
    for context in sorted({min(bucket.context, longest) for bucket in plan.step_shapes.buckets}):
        for count in range(1, most + 1):
            lengths = [max(context - 8, 1), *range(2, count + 1)]
            rounds[f"prompts of {lengths} tokens"] = lengths, greedy(8)
    rounds |= {name: ([5, 9], SamplingParams(max_tokens=3, **given)) for name, given in _SAMPLING.items()}
    # These fill the cache, and then the first needs one more block.
    rounds["swapping"] = [min((num_blocks - 1) * size, longest) - 4, 5], greedy(8)

    origin = plan.origins.get("preemption_mode")  # a platform may rule swapping out
    settings = {"num_gpu_blocks_override": num_blocks, "preemption_mode": origin.value if origin else "swap"}
    with engine(subject, case, **SMALL_STEPS, **settings, enable_prefix_caching=True) as llm:
        runtime = cast(Any, llm.engine.local.runner).runtime
        if not (at_start := runtime.num_compilations()):
            raise Failed("an engine has started, and num_compilations is 0, so it counts nothing")
        for name, (lengths, params) in rounds.items():
            subject.trying(f"{case}, with {name}")
            prompts = [[token_id((seq, at), VOCAB_SIZE) for at in range(end)] for seq, end in enumerate(lengths)]
            generate(llm, prompts, params)
            if count := runtime.num_compilations() - at_start:
                raise Failed(f"after start-up, its compiler ran {count} more time{'s' * (count > 1)}, for {name}")
        return {"inputs": len(rounds), "steps": llm.get_stats().num_steps, "swaps": llm.get_stats().swaps}
