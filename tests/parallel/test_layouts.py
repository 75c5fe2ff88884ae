"""Each pair of axes, with real processes, gives one rank's numbers whichever way its collectives are fused."""

import pytest
import torch

from fuseplane import LLM, ops
from fuseplane.config import EngineSettings
from fuseplane.explain.fit import Deployment
from fuseplane.graph import calls_of
from support.draft_heads import deepseek_mtp
from support.emulation import TOLERANCES, on_kernels
from support.logits import assert_logits_close, random_ids
from support.plans import ON_RANDOM_WEIGHTS, passes, write_config
from support.requests import greedy, tokens
from support.tokenizer import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("forked_workers")
TP, PP, EP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"enable_expert_parallel": True}
DP = {"data_parallel_size": 2}
LAYOUTS = {"TP x PP": TP | PP, "PP x EP": TP | PP | EP, "TP x DP": TP | DP, "DP x EP": TP | DP | EP}
LAYOUTS |= {"PP x DP": PP | DP, "PP x DP x EP": PP | DP | EP}
FUSIONS = ("unfused", "fuse_allreduce_rms", "enable_sp")
SAMPLE = {("PP x EP", "fuse_allreduce_rms", True), ("DP x EP", "fuse_allreduce_rms", True)}
COMMON = {"max_logprobs": VOCAB_SIZE, "max_num_batched_tokens": 16, "skip_tokenizer_init": True}
FEW = dict.fromkeys(range(20, 23), 9.0)  # among these, a random head is often right
# No platform has sequence parallelism for float32. With this cell, the CPU runs it on Gloo.
SHARDING = """
from fuseplane.backend import Cell

@hookimpl
def fuseplane_fusion_support(device):
    return [Cell("enable_sp", on_from_level=None)]
"""


def fusions_of(layout):
    return FUSIONS if TP.keys() <= LAYOUTS[layout].keys() else FUSIONS[:1]


def fusing(fusion):
    flags = {flag: flag == fusion for flag in FUSIONS[1:]}
    return passes(**flags, **{"sp_min_token_num": 1} if fusion == "enable_sp" else {})


def logprobs_of(llm, lengths, num_tokens, bias):
    """[positions, vocabulary], for prompts that run together and for what follows them. They are logits, shifted."""
    params = greedy(num_tokens, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE, logit_bias=bias)
    outputs = llm.generate([tokens(random_ids(length, length)) for length in lengths], params, use_tqdm=False)
    rows = (row for output in outputs for row in (*output.prompt_logprobs[1:], *output.outputs[0].logprobs))
    return torch.tensor([[row[token].logprob for token in range(VOCAB_SIZE)] for row in rows])


def assert_every_stage_fuses(model, settings, fusion):
    """No plain all-reduce is left, not even the one between two stages' layers."""
    deployment = Deployment.of(EngineSettings(model=str(model), **settings))
    size = deployment.settings.tensor_parallel_size
    for stage in range(deployment.settings.pipeline_parallel_size) if size > 1 else ():
        plan = deployment.plan(stage * size)
        fused = {site.fusion for site in plan.sites if site.outcome == "fused"}
        assert fused & {*FUSIONS} == {fusion} - {"unfused"}
        assert bool(calls_of(plan.ranges[0].graph, ops.all_reduce)) == (fusion == "unfused")


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """A DeepSeek with an MTP head and 9 experts in every layer, and its logprobs."""
    sizes = {"first_k_dense_replace": 0, "n_routed_experts": 9, "n_group": 3}
    oracle = deepseek_mtp("deepseek_v3", tmp_path_factory.mktemp("deepseek"), **sizes)
    with LLM(oracle.model, **COMMON) as llm:
        return oracle, logprobs_of(llm, (21, 3, 8), 8, FEW)


@pytest.mark.parametrize(
    ("layout", "fusion", "speculates"),
    [
        pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.slow)
        for case in (
            (layout, fusion, on) for layout in LAYOUTS for fusion in fusions_of(layout) for on in (False, True)
        )
    ],
)
def test_on_the_cpu(make_llm, install_backend, one_rank, layout, fusion, speculates):
    if fusion == "enable_sp":
        install_backend("sharding", SHARDING)
    oracle, expected = one_rank
    drafts = oracle.config | {"num_speculative_tokens": 2, "disable_by_batch_size": 10**6}
    settings = COMMON | LAYOUTS[layout] | fusing(fusion) | {"speculative_config": drafts if speculates else None}
    llm = make_llm(oracle.model, **settings)
    assert expected.std() > 0.01
    assert_logits_close(logprobs_of(llm, (21, 3, 8), 8, FEW), expected)
    assert bool(llm.get_stats().accepted_tokens) == speculates
    assert_every_stage_fuses(oracle.model, settings, fusion)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "platform", "fusion", "speculates"),
    [
        # Speculation is on and off in turn, since each case takes long.
        pytest.param(layout, platform, fusion, (row + column + count) % 2 == 0, marks=pytest.mark.job(job))
        for row, layout in enumerate(LAYOUTS)
        for platform, job, count in (("cuda_sm90", "cuda_sm90", 2), ("rocm", "rocm_aiter", 1))  # ROCm has no enable_sp
        for column, fusion in enumerate(fusions_of(layout)[1 : 1 + count] or ["unfused"])
    ],
)
def test_on_emulated_gpus(make_llm, tmp_path, layout, platform, fusion, speculates):
    """The fused all-reduces take only 16 bits. Every token takes every expert, so no rounding changes a choice."""
    sizes = {"hidden_size": 512, "intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 5}
    model = write_config(tmp_path, architectures=["MixtralForCausalLM"], dtype="float16", **sizes)
    common = COMMON | {"max_num_batched_tokens": 2}
    settings = on_kernels(platform, **common | LAYOUTS[layout] | fusing(fusion)) | {"max_num_seqs": 2}
    if speculates:
        settings["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 1}
    llms = make_llm(model, **ON_RANDOM_WEIGHTS | common), make_llm(model, **settings)
    expected, actual = (logprobs_of(llm, (3,), 4 if speculates else 2, {20: 100}) for llm in llms)
    assert bool(llms[1].get_stats().accepted_tokens) == speculates
    assert (actual - expected).abs().max() < TOLERANCES[torch.float16] * expected.std()
    assert_every_stage_fuses(model, settings, fusion)
