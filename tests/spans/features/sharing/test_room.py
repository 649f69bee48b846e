"""The room that requests take when they share blocks, on vLLM's real scheduler."""

import pytest

from tests.spans.helpers import engine, scheduler_of


@pytest.fixture(scope="module")
def configs(tiny):
    with engine(tiny("llama"), max_model_len=8192) as llm:
        return scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config


def test_32_requests_take_at_most_a_quarter_of_the_blocks_of_copying(configs):
    from benchmarks.sharing import occupancy

    copied, shared = (occupancy(configs, "gap 32", shares, 1000, 20000) for shares in (False, True))
    assert copied[1] == shared[1] == 32
    assert shared[0] <= copied[0] / 4


@pytest.mark.parametrize(("policy", "least"), [("gap 32", 16), ("default", 8)])
def test_in_a_pool_for_the_documents_and_four_copies_many_more_decode_at_once(configs, policy, least):
    from benchmarks.sharing import occupancy, small_pool

    assert occupancy(configs, policy, True, 1000, small_pool(1000, 64))[1] >= least
