"""A real Ray cluster of two nodes, on loopback."""

import os
import signal

import pytest

from fuseplane import SamplingParams
from fuseplane.errors import EngineDeadError, SettingsError
from support.logits import assert_logits_close, engine_logits, random_ids
from support.processes import assert_gone

IDS = random_ids(20)


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        # Ray then takes 127.0.0.1 for each node's address, and reports to nobody.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # had Ray been imported before
        # The API server asks the clouds' metadata addresses where it is, even with reports off. Nothing here needs it.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_generating_across_two_nodes(make_llm, ray, size):
    on_sigterm = signal.getsignal(signal.SIGTERM)
    llm = make_llm(**{size: 2}, distributed_executor_backend="ray", disabled_kernels=["cpu_shared_*"])
    assert signal.getsignal(signal.SIGTERM) is on_sigterm
    runner = llm.engine.core.runner
    (group,) = (one for one in ray.util.placement_group_table().values() if one["state"] == "CREATED")
    assert len(set(group["bundles_to_node_id"].values())) == 2
    assert runner.rendezvous[0] == "127.0.0.1"
    assert_logits_close(engine_logits(llm, IDS, 4), engine_logits(make_llm(), IDS, 4))
    llm.close()
    assert_gone(runner.workers.launch.pids)
    assert not ray.is_initialized()


@pytest.mark.slow
def test_ranks_that_share_memory_until_one_is_killed(make_llm, ray):
    llm = make_llm(tensor_parallel_size=2, distributed_executor_backend="ray")
    assert_logits_close(engine_logits(llm, IDS, 4), engine_logits(make_llm(), IDS, 4))
    pids = llm.engine.core.runner.workers.launch.pids
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(EngineDeadError, match="rank 1"):
        llm.generate("the cat", SamplingParams(max_tokens=4), use_tqdm=False)
    assert_gone(pids)


@pytest.mark.slow
def test_a_cluster_that_is_too_small(make_llm, ray):
    with pytest.raises(SettingsError, match="has 2 CPU for 4 ranks"):
        make_llm(tensor_parallel_size=4, distributed_executor_backend="ray")
