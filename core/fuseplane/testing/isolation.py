"""NaN planted in one request, which must fail with the cause and harm no other."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from fuseplane.backend import Parameter
from fuseplane.llm import LLM
from fuseplane.loading.dummy import RandomSource
from fuseplane.loading.sources import dense_parameter, projections
from fuseplane.loading.weights import stored_weights
from fuseplane.outputs import CompletionOutput
from fuseplane.sampling_params import SamplingParams
from fuseplane.testing.cases import Case
from fuseplane.testing.engines import all_fusions, engine, generate, logprob_table, tolerance_for, usual_case
from fuseplane.testing.outcome import Details
from fuseplane.testing.subject import Subject, Variation
from fuseplane.worker.harness import Failed
from fuseplane.worker.harness.steps import VOCAB_SIZE

_POISON = VOCAB_SIZE - 1  # its embedding is infinite, which the first norm turns into NaN


def check_nan(subject: Subject) -> Details:
    plain = usual_case(subject, Case("Llama", dtype="float16"))
    cases = [plain, replace(plain, fp8_cache=True)][: subject.effort(1, 2, 2)]
    cases = [case for case in cases if subject.plan(case, Variation())]
    return {"inputs": len(cases), "steps": sum(_check_case(subject, case) for case in cases)}


def _check_case(subject: Subject, case: Case) -> int:
    """The cache is so small that the others must reuse the blocks that held NaN."""
    settings = all_fusions(subject) | {"enable_prefix_caching": True, "num_gpu_blocks_override": 4}
    prefix = [at % _POISON for at in range(case.block_size + 1)]  # a whole block, and the start of the next
    bad, sharing, stranger = [*prefix, _POISON, 5], [*prefix, 6], [7, 8, 9]
    rounds = {"beside it": [bad, sharing, stranger], "after it, in the blocks that it has left": [stranger, sharing]}
    subject.trying(f"{case}, with NaN in one request")
    with engine(subject, case, model=_poisoned_model(subject, case), load_format="auto", **settings) as llm:
        usual = {tuple(prompt): _complete(llm, [prompt])[0] for prompt in (sharing, stranger)}
        if any(output.finish_reason == "error" for output in usual.values()):
            raise Failed("NaN reaches a request that has none, from whatever its blocks held before")
        llm.reset_prefix_cache()
        tolerance = tolerance_for(case, llm.engine.local.plan)
        for place, prompts in rounds.items():
            for prompt, output in zip(prompts, _complete(llm, prompts), strict=True):
                if prompt is bad:
                    if output.finish_reason != "error" or "NaN" not in str(output.stop_reason):
                        raise Failed(f"a request whose hidden states are NaN gets the tokens {output.token_ids}")
                    continue
                if output.finish_reason == "error":
                    raise Failed(f"NaN reaches a request that has none from one that has, when it runs {place}")
                actual = logprob_table(output.logprobs, VOCAB_SIZE)[0]
                expected = logprob_table(usual[tuple(prompt)].logprobs, VOCAB_SIZE)[0]
                if not (actual - expected).square().mean().sqrt() <= tolerance * expected.std():
                    raise Failed(f"NaN in one request changes the logits of another, which runs {place}")
        return llm.get_stats().num_steps


def _complete(llm: LLM, prompts: list[list[int]]) -> list[CompletionOutput]:
    params = SamplingParams(
        max_tokens=2, seed=0, top_p=0.9, logit_bias={_POISON: -100}, logprobs=VOCAB_SIZE, ignore_eos=True
    )
    return [output.outputs[0] for output in generate(llm, prompts, params)]


def _poisoned_model(subject: Subject, case: Case) -> Path:
    plan, parameters = subject.plan(case, Variation()), list[Parameter]()
    assert plan is not None
    for weight in stored_weights(plan.weights):
        if isinstance(weight, Parameter):
            parameters.append(weight)
        else:
            parameters += [dense_parameter(one, weight) for one, _ in projections(weight)]
    tensors = {one.name: RandomSource().parameter(one) for one in parameters}
    tensors["model.embed_tokens.weight"][_POISON] = torch.inf
    folder = subject.write_model(case.config(subject.settings.seed))
    save_file(tensors, folder / "model.safetensors")
    return folder
