"""vLLM's own events and counters stay true beside spans."""

import pytest

from tests.spans.helpers import FIXED_GAPS, Case, doc, engine, scheduler_of, text

CASE = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 45))
SHUFFLED = Case.of(text(6, 23), doc(2, 77), doc(1, 100), text(5, 9))


def total(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def predicted_hit(events, tokens):
    """As a router does it: follow the stored blocks' tokens down from the root."""
    children = {}
    for event in (event for event in events if hasattr(event, "token_ids")):
        assert len(event.token_ids) == 16 * len(event.block_hashes)
        parent = event.parent_block_hash
        for index, block_hash in enumerate(event.block_hashes):
            children[parent, tuple(event.token_ids[16 * index : 16 * index + 16])] = block_hash
            parent = block_hash
    parent, hit = None, 0
    while parent := children.get((parent, tuple(tokens[hit : hit + 16]))):
        hit += 16
    return hit


@pytest.mark.parametrize("as_numbers", ["1", "0"])
def test_a_router_that_indexes_kv_events_by_tokens_predicts_the_real_hit(tiny, as_numbers):
    from vllm.config import KVEventsConfig

    config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    with engine(
        tiny("llama"),
        FIXED_GAPS | {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": as_numbers},
        kv_events_config=config,
    ) as llm:
        events = []
        scheduler_of(llm).kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        CASE.run(llm)
        # The second is what a source holds: the anchor, then the document.
        unmarked = [Case(CASE.tokens, []), Case([1, *doc(1, 100)], [])]
        predicted = [predicted_hit(events, case.tokens) for case in unmarked]
        assert predicted == [case.run(llm, marked=False).num_cached_tokens for case in unmarked] == [48, 0]
        assert predicted_hit(events, CASE.tokens) == 240


def test_vllms_counters_of_cached_tokens_agree(tiny):
    with engine(tiny("llama")) as llm:
        cached = sum(case.run(llm).num_cached_tokens for case in (CASE, SHUFFLED, SHUFFLED))
        names = ("prompt_tokens_cached", "prompt_tokens_cached_by_source", "prefix_cache_hits")
        assert [total(llm, name) for name in names] == [cached] * 3
    assert cached > 113 + 192
