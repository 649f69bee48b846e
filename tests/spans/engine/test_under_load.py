"""Full pools, on vLLM's real scheduler. `benchmarks.load` runs the same traffic at length."""

import time
from unittest import mock

import pytest

from tests.spans.helpers import Case, doc, engine, scheduler_of, text


@pytest.fixture(scope="module")
def configs(tiny):
    with engine(tiny("llama"), max_model_len=8192) as llm:
        return scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config


@pytest.fixture(scope="module")
def traffic(configs):
    from tests.spans import traffic

    return traffic


def test_follow_ups_whose_copies_are_evicted_compute_what_stock_does(configs, traffic):
    stock, ours = (traffic.follow_ups(configs, policy, 1.4, turns=3) for policy in ("stock", "gap 32"))
    assert ours == stock


def test_under_the_default_a_pool_that_holds_the_conversations_on_stock_holds_them_too(configs, traffic):
    tight, roomy = (traffic.follow_ups(configs, "default", factor, turns=3) for factor in (1.2, 3))
    assert tight == roomy < 5 * traffic.follow_ups(configs, "stock", 1.2, turns=3)


@pytest.mark.parametrize(("idle_seconds", "hits"), [(0, 0), (301, 1)])
def test_a_span_that_was_used_once_gives_way_to_live_blocks_only(configs, traffic, idle_seconds, hits):
    engine, now = traffic.Traffic(configs, "default", 100), time.monotonic()
    engine.send([Case.of(text("older", 750)), Case.of(text(3, 23), doc(1, 32), text(1, 9))])
    with mock.patch("time.monotonic", lambda: now + idle_seconds):
        engine.send([Case.of(text(0, 23), doc(0, 200), text(1, 9)), Case.of(text("newer", 400))])
        assert engine.send([Case.of(text(2, 23), doc(0, 200), text(1, 9))])["hits"] == hits


@pytest.mark.parametrize("policy", ["gap 32", "default"])
def test_copies_do_not_push_sources_out(configs, traffic, policy):
    requests = traffic.draw(0, 30, 0, 60)
    assert traffic.hit_rate(configs, policy, requests, room=60, warm_up=30)[0] == 1


def test_copies_stay_while_the_pool_has_empty_blocks(configs, traffic):
    engine, cases = traffic.Traffic(configs, "gap 32", 2000), traffic.retrieval(traffic.draw(0, 30, 0, 3))
    engine.send(cases)
    assert engine.send(cases[:1])["hits"] == 0, "it was spliced again, and not a prefix hit"


def test_a_prefix_hit_keeps_the_sources_under_it(configs, traffic):
    engine = traffic.Traffic(configs, "gap 32", 100)
    popular = Case.of(text(0, 23), doc(0, 200), text(1, 9))
    engine.send([Case.of(text(3, 23), doc(0, 200), text(1, 9))])
    # The pool turns over several times. Two clients, so that the popular copies are held meanwhile.
    for number in range(12):
        lengths = iter([20, 1])
        engine.send([popular, Case.of(text((number, "plain"), 400))], 2, lengths.__next__)
    counts = engine.send([Case.of(text(2, 23), doc(0, 200), text(1, 9))])
    assert (counts["hits"], counts["misses"]) == (1, 0)


@pytest.mark.parametrize("policy", ["gap 32", "default"])
def test_cold_requests_do_not_get_plain_ones_preempted(configs, traffic, policy):
    assert traffic.preemptions(configs, policy, seed=0, count=64) == 0


@pytest.mark.parametrize("policy", ["gap 32", "default"])
@pytest.mark.parametrize(("spans", "length"), [(2000, 1), (100, 16), (100, 17), (50, 40), (50, 48), (4, 500)])
@pytest.mark.parametrize("anchor_length", [148, 639])
def test_a_cold_request_computes_at_most_twice_its_prompt_and_one_anchor(
    configs, traffic, policy, spans, length, anchor_length
):
    assert traffic.cold_cost(configs, policy, spans, length, anchor_length) <= 2


@pytest.mark.parametrize(("length", "is_stored"), [(47, False), (48, True)])
def test_a_span_is_stored_only_if_16_of_its_tokens_are_spliced(configs, traffic, length, is_stored):
    engine = traffic.Traffic(configs, "gap 32", 100)
    counts = engine.send([Case.of(text(0, 23), doc(0, length), text(1, 9))])
    assert (counts["misses"], counts["fallbacks:spans_too_short"]) == (is_stored, not is_stored)
