"""Replicas that share their experts."""

import os
import signal
import threading

import pytest
import torch

from support.emulation import TOLERANCES, on_kernels
from support.families import family_config
from support.logits import assert_logits_close, random_ids
from support.models import save_model
from support.plans import ON_RANDOM_WEIGHTS, passes, write_config
from support.processes import assert_gone
from support.requests import generated_ids, greedy, tokens
from support.serving import wait_for
from support.tokenizer import VOCAB_SIZE

pytestmark = [pytest.mark.usefixtures("forked_workers"), pytest.mark.slow]
SHARING = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    config = family_config("mixtral", num_local_experts=7, max_position_embeddings=1 << 17)
    return save_model(config, tmp_path_factory.mktemp("mixture"))


def output_logprobs(llm, lengths, num_tokens=3, **params):
    prompts = [tokens(random_ids(length, length)) for length in lengths]
    outputs = llm.generate(prompts, greedy(num_tokens, logprobs=VOCAB_SIZE, **params), use_tqdm=False)
    rows = (row for output in outputs for row in output.outputs[0].logprobs)
    return torch.tensor([[row[token].logprob for token in range(VOCAB_SIZE)] for row in rows])


def test_idle_short_and_long_steps_side_by_side(make_llm, mixture):
    """The long step sends only the rows that are needed."""
    one, three = (
        make_llm(mixture, max_logprobs=VOCAB_SIZE, **own) for own in ({}, SHARING | {"data_parallel_size": 3})
    )
    for lengths in ([5], [700, 9], [530, 3, 600, 20]):
        assert_logits_close(output_logprobs(three, lengths), output_logprobs(one, lengths))
    for name in ("prompt_tokens", "generated_tokens", "prefix_queried_tokens"):  # the idle ones' steps are not counted
        assert getattr(three.get_stats(), name) == getattr(one.get_stats(), name)


def test_they_die_and_start_again_together(make_llm, mixture):
    llm = make_llm(mixture, **SHARING, max_num_seqs=1)
    supervisor, prompts = llm.engine.replicas.supervisor, [tokens([9]), tokens([10]), tokens([11])]
    expected = generated_ids(llm.generate(prompts[2:], greedy(), use_tqdm=False))
    children = [process.child for process in supervisor.live]

    def kill_a_worker():
        wait_for(lambda: min(stats.generated_tokens for stats in supervisor.stats()) > 10)
        os.kill(children[1].workers.pids[0], signal.SIGKILL)

    threading.Thread(target=kill_a_worker).start()
    *running, queued = llm.generate(prompts, [greedy(100_000), greedy(100_000), greedy()], use_tqdm=False)
    for output in running:
        assert output.outputs[0].finish_reason == "error"
        assert "replica 1 died, because rank 0" in output.outputs[0].stop_reason
    assert generated_ids([queued]) == expected
    assert_gone([pid for child in children for pid in (child.pid, *child.workers.pids)])


def test_a_model_without_experts_ties_nothing_together(make_llm):
    supervisor = make_llm(**SHARING).engine.replicas.supervisor
    first, second = supervisor.live
    first.child.kill()
    wait_for(lambda: supervisor.live[0] not in (None, first))
    assert supervisor.live[1] is second


@pytest.mark.job("cuda_sm90")
def test_steps_of_different_token_ranges_and_graphs(make_llm, tmp_path):
    """One replica's step is too long for any CUDA graph and then has one, while the other's is short or a decode."""
    sizes = {"hidden_size": 512, "intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 4}
    model = write_config(tmp_path, architectures=["MixtralForCausalLM"], dtype="float16", num_hidden_layers=1, **sizes)
    common = {"max_logprobs": VOCAB_SIZE, "max_num_batched_tokens": 17, "skip_tokenizer_init": True}
    fusions = passes(fuse_allreduce_rms=True, enable_sp=True, sp_min_token_num=4)
    settings = on_kernels("cuda_sm90", **common | SHARING | fusions, tensor_parallel_size=2) | {"max_num_seqs": 2}
    llms = make_llm(model, **ON_RANDOM_WEIGHTS | common), make_llm(model, **settings)
    assert llms[1].engine.core.info.step_sizes == [1, 4]
    expected, actual = (output_logprobs(llm, (22, 2), logit_bias={20: 100}) for llm in llms)
    assert (actual - expected).abs().max() < TOLERANCES[torch.float16] * expected.std()
