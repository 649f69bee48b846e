"""Gemma 4, whose KV cache groups have blocks of 16 and of 32 tokens."""

import pytest

from tests.spans.features.audit.test_audit import audited, idle
from tests.spans.helpers import Case, counter, difference, doc, engine, run_all, scheduler_of, text
from tests.spans.offloading import RAM, empty_the_pool, run_counting
from tests.spans.test_models import NEAR, far, reference_for
from tests.spans.test_query_aware import DEBUG, check


def sizes_of(llm):
    managers = scheduler_of(llm).kv_cache_manager.coordinator.single_type_managers
    return {type(manager).__name__: manager.block_size for manager in managers}


@pytest.mark.parametrize(
    ("name", "full", "sliding"),
    [pytest.param("gemma4", 32, 16, marks=pytest.mark.matrix), ("gemma4-e", 16, 32)],
)
def test_it_matches_the_reference_near_and_far_and_warm_equals_cold(tiny, name, full, sliding):
    reference = reference_for(tiny(name))
    with engine(tiny(name), max_model_len=3020) as llm:
        assert sizes_of(llm) == {"FullAttentionManager": full, "SlidingWindowManager": sliding}
        cold = NEAR.run(llm, 0)
        assert llm.reset_prefix_cache(), "a block is still held"
        distant, warm, again = far(2500).run(llm, 8), NEAR.run(llm, 0), NEAR.run(llm, 0)
        assert difference(NEAR.run(llm, 100, salt="marked"), NEAR.run(llm, marked=False)) < 1e-4
    assert reference.error(cold, NEAR.spans, 0) < 1e-3
    assert reference.error(cold, [], 0) > 1e-2, "exact output would pass too"
    assert reference.error(distant, far(2500).spans, 8) < 1e-3
    assert warm.num_cached_tokens == 100 + 90
    assert again.num_cached_tokens == 295, "all but the last text, by a prefix hit of 288 and a splice"
    assert max(difference(warm, cold), difference(again, cold)) < 1e-4


def test_query_aware_repairs_what_the_reference_attends_to_and_the_audit_is_exact(tiny, log):
    with engine(tiny("gemma4"), DEBUG | {"VLLM_V1_SPANS_AUDIT": "1"}) as llm:
        check(llm, reference_for(tiny("gemma4")), log)
        idle(llm)
        before = audited()
        # Behind the anchor itself, a span's stored KV is exact.
        Case.of([1], doc(7, 150), text(2, 9)).run(llm)
        idle(llm)
        found = audited() - before
    assert found.pop("divergence:greedy", 0) < 1e-5
    assert found == {"requests:greedy": 1, "same:greedy": 1, "tokens:greedy": 3}


def test_a_pool_so_small_that_requests_are_preempted_changes_no_result(tiny):
    cases = [Case.of(text(n, 1 + 2 * n), doc(n % 3 + 20, 45), doc(9, 40), text(n + 10, 9)) for n in range(5)]
    options = {"num_gpu_blocks_override": 60, "max_model_len": 420, "max_num_batched_tokens": 96}
    with engine(tiny("gemma4"), async_scheduling=True, **options) as llm:
        outputs = run_all(llm, cases, max_tokens=260)
        assert llm.reset_prefix_cache(), "a block is still held"
        assert counter(llm, "fallbacks") == 0
        assert sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions") > 0
    reference = reference_for(tiny("gemma4"))
    for case, output in zip(cases, outputs, strict=True):
        assert reference.error(output, case.spans) < 1e-3


@pytest.mark.parametrize("is_unified", [False, True])
def test_spans_are_offloaded_only_with_pages_of_both_sizes_in_one_group(tiny, log, is_unified):
    with engine(tiny("gemma4"), disable_hybrid_kv_cache_manager=is_unified, **RAM) as llm:
        assert len(sizes_of(llm)) == (1 if is_unified else 2)
        NEAR.run(llm)
        empty_the_pool(llm)
        output, found = run_counting(llm, NEAR)
    assert found == ({"ram": 3} if is_unified else {"misses": 3})
    assert reference_for(tiny("gemma4")).error(output, NEAR.spans) < 1e-3
    assert sum("--disable-hybrid-kv-cache-manager" in line for line in log) == (not is_unified)
