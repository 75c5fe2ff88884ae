"""Which replica a request is sent to. No engine runs here."""

from itertools import count

import pytest

from fuseplane import SamplingParams
from fuseplane.config import EngineSettings
from fuseplane.engine.messages import LoraFile, NewRequest, Suppression
from fuseplane.errors import SettingsError
from fuseplane.frontend.routing import Router
from support.logits import random_ids

NUMBERS = count()


def request(token_ids, n=1, **fields):
    return NewRequest(next(NUMBERS), token_ids, SamplingParams(n=n), 1, 0, set(), Suppression(), **fields)


def visit(router, one, candidates=range(4)):
    """Where a request goes that ends at once."""
    router.release(one, index := router.assign(one, candidates))
    return index


@pytest.fixture
def router():
    return Router(4, block_size=16, num_blocks=64, max_num_seqs=32)


def test_conversations_spread_out_and_then_stay(router):
    prompts = [random_ids(40, seed) for seed in range(8)]
    assert [visit(router, request(prompt)) for prompt in prompts] == [0, 1, 2, 3] * 2
    assert [visit(router, request(prompt + random_ids(50))) for prompt in reversed(prompts)] == [3, 2, 1, 0] * 2


def test_the_longest_prefix_wins(router):
    prompt = random_ids(100)
    for index, length in enumerate((32, 80, 48)):
        visit(router, request(prompt[:length]), [index])
    assert visit(router, request(prompt)) == 1
    assert visit(router, request(prompt), [0, 2, 3]) == 2


@pytest.mark.parametrize("fields", [{"cache_salt": "other"}, {"lora": LoraFile("name", "path", "key")}])
def test_a_prefix_under_another_salt_or_adapter_attracts_nothing(router, fields):
    prompt = random_ids(64)
    assert [visit(router, request(prompt, **own)) for own in ({}, fields, {}, fields)] == [0, 1, 0, 1]


@pytest.mark.parametrize(("load", "max_num_seqs", "stays"), [(8, 32, True), (9, 32, False), (4, 4, False)])
def test_an_overloaded_replica_loses_its_conversation(load, max_num_seqs, stays):
    router, prompt = Router(2, 16, 64, max_num_seqs), random_ids(64)
    visit(router, request(prompt), [0])
    router.assign(request([1], n=load), [0])
    assert (router.assign(request(prompt), [0, 1]) == 0) == stays


def test_a_system_prompt_does_not_draw_everything_to_one_replica(router):
    chosen = [router.assign(request(random_ids(320) + random_ids(20, seed)), range(4)) for seed in range(1, 17)]
    assert all(3 <= chosen.count(index) <= 5 for index in range(4))


@pytest.mark.parametrize("how", ["evicted", "emptied"])
def test_what_has_left_a_cache_is_forgotten(router, how):
    prompt = random_ids(64)
    visit(router, request(prompt), [3])
    if how == "evicted":
        visit(router, request(random_ids(2000, 1)), [3])
    else:
        router.forget(3)
    assert visit(router, request(prompt)) == 0
    for index in range(4):
        router.forget(index)
    assert not router._holders


@pytest.mark.parametrize(
    ("given", "result"),
    [
        ({"data_parallel_size_local": 4, "data_parallel_address": "127.0.0.1", "data_parallel_backend": "mp"}, "mp"),
        ({"data_parallel_size_local": 2, "data_parallel_backend": "ray"}, "ray"),
        ({"data_parallel_size_local": 2}, "data_parallel_size_local=2 is not supported.*ray"),
        ({"data_parallel_rank": 1}, "data_parallel_rank=1 is not supported.*load balancer"),
        ({"data_parallel_backend": "other"}, "choose mp or ray"),
    ],
)
def test_vllms_settings_for_replicas_are_honoured_or_refused(given, result):
    if result in ("mp", "ray"):
        assert EngineSettings(model="m", data_parallel_size=4, **given).distributed_executor_backend == result
    else:
        with pytest.raises(SettingsError, match=result):
            EngineSettings(model="m", data_parallel_size=4, **given)
