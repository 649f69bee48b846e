"""Hybrid models with random weights, one for each kind of recurrent layer, against the reference."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, passes, run_all, scheduler_of, text
from tests.spans.offloading import empty_the_pool, on_disk, run_counting

FORCED = {"VLLM_V1_SPANS_RECURRENT": "force"}
# Each token that random weights attend to brings a lead-in, so they need even less.
EFFORT = 0.02
SYSTEM = text(0, 39)
FIRST = Case.of(SYSTEM, doc(1, 230), doc(2, 177), text(3, 60), doc(4, 190), text(5, 9))
MOVED = Case.of(SYSTEM, doc(4, 190), text(6, 1), doc(1, 230), doc(2, 177), text(7, 12))


def hybrid(folder, **options):
    return engine(folder, FORCED, gap_policy_config={"effort": EFFORT}, **options)


def reference_for(folder):
    from tests.spans.models.recurrent.reference import ChainReference

    reference = ChainReference(folder, anchor=[1])
    reference.effort = EFFORT
    return reference


def is_pool_free(llm):
    pool = scheduler_of(llm).kv_cache_manager.block_pool
    return pool.get_num_free_blocks() == pool.num_gpu_blocks - 1


@pytest.mark.parametrize("name", ["lfm2", "granite-4-h", "qwen3.5"], scope="class")
class TestEachKind:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, tiny, name):
        with hybrid(tiny(name)) as llm:
            yield llm

    @pytest.fixture
    def llm(self, started):
        assert started.reset_prefix_cache()
        yield started
        assert is_pool_free(started)

    @pytest.mark.parametrize("gap", [0, 8, None])
    def test_cold_and_warm_match_the_reference(self, llm, tiny, name, gap):
        reference, cold = reference_for(tiny(name)), MOVED.run(llm, gap, salt="cold")
        FIRST.run(llm, gap)
        warm = MOVED.run(llm, gap)
        assert warm.num_cached_tokens > 300
        assert reference.error(warm, MOVED.spans, gap) < 1e-3
        assert reference.error(warm, [], 0) > 1e-2, "exact output would pass too"
        assert difference(cold, warm) < 1e-4

    def test_a_full_gap_equals_stock(self, llm):
        assert difference(FIRST.run(llm, 230, salt="marked"), FIRST.run(llm, marked=False)) < 1e-4

    def test_requests_without_spans_and_their_prefix_hits_are_unchanged(self, llm):
        alone = [FIRST.run(llm, marked=False, salt="alone", max_tokens=20) for _ in range(2)]
        FIRST.run(llm, 0, max_tokens=20)
        prompts = [{"prompt_token_ids": case.tokens} for case in (MOVED, FIRST, FIRST)]
        params = [MOVED.params(max_tokens=20), FIRST.params(marked=False, max_tokens=20), FIRST.params(4)]
        first, again = (llm.generate(prompts, params, use_tqdm=False)[1] for _ in range(2))
        # The spliced request has left a state at the last block before its spans, and nothing further.
        assert first.num_cached_tokens == 32
        assert again.num_cached_tokens == alone[1].num_cached_tokens > 600
        assert max(difference(first, alone[0]), difference(again, alone[1])) < 1e-4

    def test_the_text_before_the_spans_is_a_prefix_hit(self, llm):
        FIRST.run(llm)
        with passes(llm) as seen:
            MOVED.run(llm)
        assert min(position for one in seen for position, _ in one) == 32

    def test_a_follow_up_with_fixed_gaps_goes_on_from_the_answers_state(self, llm, tiny, name):
        answer = FIRST.run(llm, 4, max_tokens=24).outputs[0].token_ids
        follow_up = Case([*FIRST.tokens, *answer, *text(9, 7)], FIRST.spans)
        with passes(llm) as seen:
            output = follow_up.run(llm, 4)
        assert seen[0][0][0] > len(FIRST.tokens)
        assert reference_for(tiny(name)).error(output, FIRST.spans, 4) < 1e-3


@pytest.mark.parametrize("gap", [1, None])
def test_small_steps_and_preemption_change_nothing(tiny, gap):
    options = {"max_num_batched_tokens": 90, "max_num_seqs": 4, "async_scheduling": True}
    with hybrid(tiny("qwen3.5"), max_model_len=1024, num_gpu_blocks_override=200, **options) as llm:
        scheduler, cases = scheduler_of(llm), [FIRST, MOVED]
        for number, case in enumerate(cases):
            llm.llm_engine.add_request(str(number), {"prompt_token_ids": case.tokens}, case.params(gap))
        outputs = {}
        for step in range(200):
            if step in (4, 9, 12) and scheduler.running:
                # It preempts every running request, and drops the steps under way.
                assert llm.reset_prefix_cache(reset_running_requests=True)
            outputs |= {one.request_id: one for one in llm.llm_engine.step() if one.finished}
            if len(outputs) == len(cases):
                break
        assert counter(llm, "fallbacks") == 0
        assert is_pool_free(llm)
    reference = reference_for(tiny("qwen3.5"))
    for number, case in enumerate(cases):
        assert reference.error(outputs[str(number)], case.spans, gap) < 1e-3


def test_spans_come_back_from_ram_and_disk_without_any_state(tiny, tmp_path):
    with hybrid(tiny("qwen3.5"), async_scheduling=True, **on_disk(tmp_path)) as llm:
        FIRST.run(llm)
        empty_the_pool(llm)
        from_ram, tiers = run_counting(llm, MOVED)
        assert tiers == {"ram": 3}
        empty_the_pool(llm, and_ram=True)
        from_disk, tiers = run_counting(llm, MOVED, max_tokens=20)
        assert tiers == {"disk": 3}
        # Nothing that the spliced requests offered the connector passes for exact.
        empty_the_pool(llm)
        (exact,) = run_all(llm, [MOVED], marked=False)
    reference = reference_for(tiny("qwen3.5"))
    assert max(reference.error(one, MOVED.spans) for one in (from_ram, from_disk)) < 1e-3
    assert reference.error(exact, [], 0) < 1e-3
