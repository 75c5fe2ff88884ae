"""Short ways to make requests."""

from fuseplane import SamplingParams


def tokens(token_ids):
    return {"prompt_token_ids": list(token_ids)}


def greedy(max_tokens=8, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | more)


def complete(llm, prompt, params):
    """One prompt's first completion."""
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def generated_ids(outputs):
    return [[completion.token_ids for completion in output.outputs] for output in outputs]
