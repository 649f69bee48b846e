"""Spans in the RAM of vLLM's own offloading. Its copies are made to end late, as a GPU's do."""

import contextlib
import random
from unittest import mock

import pytest

from tests.spans.helpers import (
    Case,
    Doc,
    counter,
    difference,
    doc,
    engine,
    passes,
    scheduler_of,
    text,
)
from tests.spans.offloading import RAM, empty_the_pool, on_disk, run_counting, settle, span_files, tiering
from tests.spans.slow_copies import slow_copies
from vllm_patches.core.log import logger

FIRST = Case.of(text(0, 5), doc(1, 100), doc(2, 79), text(5, 12))
MOVED = Case.of(text(1, 9), doc(2, 79), doc(1, 100), text(6, 12))
NEVER = 10**9


@pytest.fixture(scope="class")
def started(tiny):
    with engine(tiny("llama"), **RAM) as llm:
        yield llm


@pytest.fixture
def copies(started):
    with slow_copies(2) as slow:
        empty_the_pool(started, and_ram=True)
        FIRST.run(started, 4)
        empty_the_pool(started)
        yield slow
        slow.delay = 0
        settle(started)


@pytest.fixture
def llm(started, copies):
    """`FIRST`'s spans are in its RAM, and not in its pool."""
    return started


def submit(llm, name, case, gap=4, **options):
    return llm.llm_engine.add_request(name, {"prompt_token_ids": case.tokens}, case.params(gap, **options))


def step(llm, count):
    """The requests that end within these steps."""
    outputs = (output for _ in range(count) for output in llm.llm_engine.step())
    return {output.request_id: output for output in outputs if output.finished}


def is_pool_free(llm):
    scheduler = scheduler_of(llm)
    pool = scheduler.kv_cache_manager.block_pool
    return pool.get_num_free_blocks() == scheduler.kv_cache_config.num_blocks - 1


class TestOneEngine:
    """The engine has ended before any other test starts one, since a process has only one connector."""

    @pytest.mark.matrix
    def test_spans_come_back_from_ram_and_nothing_of_them_is_computed(self, llm, reference):
        with passes(llm) as seen:
            output, found = run_counting(llm, MOVED, 4, max_tokens=1)
        assert found == {"ram": 2}
        assert output.num_cached_tokens == 179 - 8
        assert sum(map(len, seen)) == 9 + 8 + 12
        assert reference.error(output, MOVED.spans, 4) < 1e-3
        assert run_counting(llm, FIRST, 4)[1] == {"gpu": 2}

    def test_promise_3_another_salt_finds_nothing_in_ram(self, llm):
        assert run_counting(llm, MOVED, salt="other")[1] == {"misses": 2}
        empty_the_pool(llm)
        assert run_counting(llm, MOVED, salt="other")[1] == {"ram": 2}

    def test_a_load_that_does_not_end_holds_up_only_its_own_request(self, llm, copies, reference):
        copies.delay = NEVER
        submit(llm, "loading", MOVED)
        submit(llm, "plain", Case(text(3, 50), []), marked=False)
        submit(llm, "cold", Case.of(text(3, 5), doc(7, 60), text(4, 5)))
        assert set(step(llm, 10)) == {"plain", "cold"}
        copies.delay = 0
        assert reference.error(step(llm, 10)["loading"], MOVED.spans, 4) < 1e-3

    def test_two_requests_share_one_load(self, llm, copies):
        submit(llm, "one", MOVED)
        submit(llm, "other", FIRST)
        assert set(step(llm, 20)) == {"one", "other"}
        assert copies.num_loads == 2

    def test_the_load_of_an_aborted_request_keeps_its_blocks_until_it_ends(self, llm, copies):
        copies.delay = NEVER
        submit(llm, "aborted", MOVED)
        step(llm, 2)
        llm.llm_engine.abort_request(["aborted"])
        step(llm, 2)
        assert not is_pool_free(llm)
        copies.delay = 0
        settle(llm)
        assert is_pool_free(llm)
        assert run_counting(llm, FIRST, 4)[1] == {"gpu": 2}

    @pytest.mark.parametrize("and_ram", [False, True])
    def test_the_cache_can_be_reset_in_the_middle_of_a_load(self, llm, copies, reference, and_ram):
        copies.delay = NEVER
        submit(llm, "loading", MOVED)
        step(llm, 2)
        assert llm.reset_prefix_cache(reset_running_requests=True, reset_connector=and_ram)
        plain = Case(text(3, 400), [])
        submit(llm, "plain", plain, marked=False, max_tokens=8)
        ended = step(llm, 2)
        copies.delay = 0
        ended |= step(llm, 20)
        assert reference.error(ended["plain"], [], 0) < 1e-3
        assert reference.error(ended["loading"], MOVED.spans, 4) < 1e-3

    def test_a_copy_that_fails_costs_a_recomputation(self, llm, copies, reference):
        copies.fails = True
        output, found = run_counting(llm, MOVED)
        assert found == {"misses": 2}
        assert reference.error(output, MOVED.spans) < 1e-3

    def test_a_span_that_is_used_from_the_pool_is_saved_again_once_ram_has_lost_it(self, llm):
        MOVED.run(llm)
        settle(llm)
        assert scheduler_of(llm).reset_connector_cache()
        assert run_counting(llm, FIRST)[1] == {"gpu": 2}
        empty_the_pool(llm)
        assert run_counting(llm, MOVED)[1] == {"ram": 2}


@pytest.mark.parametrize("seed", [0, 1])
def test_promise_1_traffic_in_a_small_pool_gets_the_results_of_a_large_one(tiny, tmp_path, seed):
    """Under the default policy, with asynchronous scheduling, preemption and aborts. With seed 1, RAM is so
    small that it loses spans too, and the files behind it hold four blocks each."""
    rng = random.Random(seed)
    documents = [doc(f"{seed} {number}", rng.randrange(90, 150)) for number in range(12)]
    cases = [
        Case.of(text(f"start {number}", 7), *rng.sample(documents, 3), text(f"end {number}", 6))
        for number in range(24)
    ]
    cases[::4] = [Case(case.tokens[:200], []) for case in cases[::4]]
    options = {"max_tokens": 24, "logprobs": 3}
    tiers = on_disk(tmp_path, cpu_bytes_to_use=3 << 19, blocks_per_chunk=4) if seed else RAM
    with engine(tiny("llama")) as llm:
        prompts = [{"prompt_token_ids": case.tokens} for case in cases]
        params = [case.params(marked=bool(case.spans), **options) for case in cases]
        expected = llm.generate(prompts, params, use_tqdm=False)
    small = {"num_gpu_blocks_override": 80, "max_model_len": 512, "async_scheduling": True}
    with engine(tiny("llama"), **small, **tiers) as llm, slow_copies(3):
        ended, aborted, scheduler = {}, set(), scheduler_of(llm)
        num_loading_steps = 0
        for number, case in enumerate(cases):
            submit(llm, str(number), case, None, marked=bool(case.spans), **options)
        while llm.llm_engine.has_unfinished_requests():
            ended |= step(llm, 1)
            loading = scheduler.span_cache.planner.sources.backing.loads and scheduler.running
            num_loading_steps += bool(loading)
            if loading and num_loading_steps in (2, 9):
                aborted.add(name := scheduler.running[-1].request_id.split("-")[0])
                llm.llm_engine.abort_request([name])
            elif loading and num_loading_steps in (5, 12, 19):
                scheduler._preempt_request(scheduler.running.pop(), 0.0, drop_stale_output=True)
        settle(llm)
        assert aborted
        assert set(ended) | aborted == set(map(str, range(len(cases))))
        assert max(difference(output, expected[int(name)]) for name, output in ended.items()) < 1e-3
        assert counter(llm, "tier_hits") - counter(llm, "tier_hits", tier="gpu") > 5
        assert seed or counter(llm, "misses") <= len(documents)
        assert is_pool_free(llm)
        assert not scheduler.connector.connector_scheduler._req_status


def test_within_a_multi_connector_only_the_offloading_hears_of_spans(tiny, reference, tmp_path):
    from vllm.config import KVTransferConfig

    example = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "example")},
    }
    # Loads this small end within their step.
    inner = [example, tiering(tmp_path / "tier", sync_load_budget_bytes=1 << 30)]
    transfer = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": inner}
    )
    longer = Case.of(text(1, 9), Doc(doc(1, 100) + text(8, 40)), text(6, 12))
    with engine(tiny("llama"), kv_transfer_config=transfer) as llm, slow_copies(2):
        FIRST.run(llm, 4)
        empty_the_pool(llm)
        # It begins as a stored span does, and so finds that span's whole blocks.
        in_part = longer.run(llm, 4)
        empty_the_pool(llm)
        output, found = run_counting(llm, MOVED, 4)
    assert (found, in_part.num_cached_tokens) == ({"ram": 2}, 95 - 4)
    assert reference.error(output, MOVED.spans, 4) < 1e-3
    assert reference.error(in_part, longer.spans, 4) < 1e-3
    assert not list((tmp_path / "example").glob("*"))


@contextlib.contextmanager
def logged_warnings():
    lines = []
    with mock.patch.object(logger, "warning", lambda form, *values: lines.append(form % values)):
        yield lines


@pytest.mark.parametrize("is_unified", [False, True])
def test_sliding_windows_are_offloaded_only_without_the_hybrid_manager(tiny, is_unified):
    with (
        logged_warnings() as lines,
        engine(tiny("gemma3"), disable_hybrid_kv_cache_manager=is_unified, **RAM) as llm,
    ):
        cold = MOVED.run(llm)
        empty_the_pool(llm)
        again, found = run_counting(llm, MOVED)
    assert found == ({"ram": 2} if is_unified else {"misses": 2})
    assert difference(cold, again) < 1e-4
    assert sum("--disable-hybrid-kv-cache-manager" in line for line in lines) == (not is_unified)


def test_offloading_that_stores_only_on_preemption_says_that_it_leaves_spans_out(tiny, log):
    from vllm.config import KVTransferConfig
    from vllm.v1.kv_offload import base

    if not hasattr(base, "StoreTrigger"):
        pytest.skip("this release always stores what it computes")
    extra = {"cpu_bytes_to_use": 20 << 20, "store_trigger": "on_preemption"}
    transfer = KVTransferConfig("OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=extra)
    with engine(tiny("llama"), kv_transfer_config=transfer) as llm:
        assert run_counting(llm, FIRST)[1] == {"misses": 2}
    assert sum("KV cache alone" in line and "store_trigger" in line for line in log) == 1


def test_a_latent_cache_comes_back_from_ram(tiny):
    with engine(tiny("deepseek-v3"), **RAM) as llm:
        cold = MOVED.run(llm)
        empty_the_pool(llm)
        again, found = run_counting(llm, MOVED)
    assert found == {"ram": 2}
    assert difference(cold, again) < 1e-4


def test_the_offloadings_kv_events_tell_of_exact_blocks_alone(tiny, tmp_path):
    from vllm.config import KVEventsConfig

    config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    with engine(
        tiny("llama"), kv_events_config=config, **on_disk(tmp_path, self_describing_kv_events=True)
    ) as llm:
        events = []
        scheduler_of(llm).kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        FIRST.run(llm)
        Case(text(3, 50), []).run(llm, marked=False)
        settle(llm)
    assert span_files(tmp_path)
    assert [token for event in events if event.medium == "CPU" for token in event.token_ids] == text(3, 50)[
        :48
    ]
