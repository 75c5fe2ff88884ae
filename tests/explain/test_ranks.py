"""What `explain` says that each rank holds and sends."""

import pytest

from fuseplane.config import EngineSettings
from fuseplane.explain.report import explain
from fuseplane.explain.summary import sections
from support.plans import passes, write_config
from support.tokenizer import VOCAB_SIZE

SIZES = {"first_k_dense_replace": 0, "n_routed_experts": 5, "vocab_size": VOCAB_SIZE}
ROW = 128 * 2  # a token's hidden state, in bytes


def outlook_of(tmp_path, **settings):
    model = write_config(tmp_path, "DeepseekV3", **SIZES)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    common = {"platform": "cuda_sm90", "max_num_seqs": 8, "max_num_batched_tokens": 64}
    return explain(EngineSettings(model=str(model), **common | layout | settings), with_outlook=True)[0]


def test_each_rank_has_its_own_memory(tmp_path):
    report = outlook_of(tmp_path)
    ranks = report["ranks"]
    assert [(one["layers"], one["experts"]) for one in ranks] == [([0, 0], 3), ([0, 0], 2), ([1, 1], 3), ([1, 1], 2)]
    assert ranks[0]["weight_bytes"] - ranks[1]["weight_bytes"] >= 3 * 128 * ROW  # one expert
    assert report["memory"]["weight_bytes"] == max(one["weight_bytes"] for one in ranks)
    assert all(
        one["weight_bytes"] + one["step_bytes"] + one["cache_bytes"] <= report["memory"]["budget_bytes"]
        for one in ranks
    )
    table, _ = dict(sections(report))["What does each rank hold and send?"]
    assert [row[:3] for row in table[1:3]] == [("0", "0-0", "3"), ("1", "0-0", "2")]


@pytest.mark.parametrize(
    ("settings", "sums"),
    [({}, 2), (passes("enable_sp", sp_min_token_num=1), 3)],  # which also gathers both residuals
    ids=["all-reduce", "sequence parallelism"],
)
def test_the_bytes_of_a_first_stage(tmp_path, settings, sums):
    """It sums the embedding and attention, and passes on the residual and its addend of the experts."""
    for step in outlook_of(tmp_path, **settings)["ranks"][0]["sends"]:
        hidden = {"decode": 4, "prefill": 64}[step["phase"]] * ROW
        assert step["bytes"] == {"tensor": sums * hidden, "pipeline": 2 * hidden, "data": 0}
