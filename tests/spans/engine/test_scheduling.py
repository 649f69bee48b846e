"""Spans beside the rest of what a scheduler does, on engines with little of everything."""

import pytest

from tests.spans.helpers import Case, counter, doc, engine, passes, run_all, scheduler_of, text

DOCUMENTS = [doc(n, 40 + 3 * n) for n in range(8)]
MANY = Case.of(text("intro", 7), *DOCUMENTS, text("question", 5))
CROWD = [Case.of(text(n, 5 + n), DOCUMENTS[n % 3], DOCUMENTS[3 + n % 2], text(n, 4)) for n in range(6)]
SMALL_POOL = {"num_gpu_blocks_override": 24, "max_model_len": 256}


def preemptions(llm):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")


@pytest.mark.matrix
@pytest.mark.parametrize(("rows", "budget"), [(1, 512), (3, 512), (8, 24)])
def test_more_segments_than_rows_or_tokens_allow(tiny, reference, rows, budget, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.hooks.config.spare_rows.NUM_SPARE_ROWS", 0)
    with engine(tiny("llama"), max_num_seqs=rows, max_num_batched_tokens=budget) as llm, passes(llm) as seen:
        outputs = run_all(llm, [MANY, CROWD[0]], 8)
    assert max(map(len, seen)) <= budget
    assert reference.error(outputs[0], MANY.spans, 8) < 1e-3
    assert reference.error(outputs[1], CROWD[0].spans, 8) < 1e-3


def test_without_chunked_prefill(tiny, reference):
    with engine(
        tiny("llama"), enable_chunked_prefill=False, max_model_len=448, max_num_batched_tokens=448
    ) as llm:
        assert reference.error(MANY.run(llm, 32), MANY.spans, 32) < 1e-3


@pytest.mark.matrix
def test_a_pool_with_room_for_one_source_splices_span_by_span_and_with_less_runs_exactly(tiny, reference):
    # 26 blocks for the prompt, 4 for the longest source, and vLLM's null block.
    with engine(tiny("llama"), num_gpu_blocks_override=31, max_model_len=448) as llm:
        assert reference.error(MANY.run(llm), MANY.spans) < 1e-3
        assert counter(llm, "fallbacks") == 0
        longer = Case([*MANY.tokens, 11], MANY.spans)
        assert reference.error(longer.run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="no_room") == 1


def test_a_span_too_long_for_its_anchor_runs_exactly(tiny, reference):
    case = Case.of(doc(0, 127))
    with engine(tiny("llama"), max_model_len=128) as llm:
        assert reference.error(case.run(llm, max_tokens=1), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="span_too_long") == 1


@pytest.mark.matrix
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_promise_1_preempted_requests_get_the_same_result(tiny, reference, asynchronous):
    with engine(tiny("llama"), async_scheduling=asynchronous, max_num_batched_tokens=64, **SMALL_POOL) as llm:
        assert (type(scheduler_of(llm)).__name__ == "AsyncScheduler") == asynchronous
        outputs = run_all(llm, CROWD, max_tokens=90)
        assert preemptions(llm) > 0
        assert llm.reset_prefix_cache()
    for case, output in zip(CROWD, outputs, strict=True):
        assert reference.error(output, case.spans) < 1e-3


def test_priority_orders_requests_and_their_sources(tiny, reference):
    with engine(tiny("llama"), scheduling_policy="priority", max_num_seqs=1, **SMALL_POOL) as llm:
        for number, priority in enumerate([5, 1, 3]):
            case = CROWD[number]
            llm.llm_engine.add_request(
                str(number), {"prompt_token_ids": case.tokens}, case.params(), priority=priority
            )
        finished = []
        while llm.llm_engine.has_unfinished_requests():
            finished += [output for output in llm.llm_engine.step() if output.finished]
    assert [output.request_id for output in finished] == ["1", "2", "0"]
    assert all(reference.error(output, CROWD[int(output.request_id)].spans) < 1e-3 for output in finished)


@pytest.mark.parametrize("interruption", ["abort", "reset"])
def test_interrupted_while_a_source_is_pending(tiny, reference, interruption):
    cases = {
        "first": Case.of(text(1, 5), doc(0, 200), text(2, 4)),
        "second": Case.of(doc(0, 200), text(3, 4)),
    }
    with engine(tiny("llama"), max_num_batched_tokens=48, long_prefill_token_threshold=24) as llm:
        core = llm.llm_engine
        for name, case in cases.items():
            core.add_request(name, {"prompt_token_ids": case.tokens}, case.params(4))
        core.step()
        core.step()
        (source,) = scheduler_of(llm).span_cache.planner.sources.leased.values()
        assert source.leases == 2
        assert not source.ready
        if interruption == "abort":
            core.abort_request(["first"])
        else:
            assert llm.reset_prefix_cache(reset_running_requests=True)
        finished = []
        while core.has_unfinished_requests():
            finished += [output for output in core.step() if output.finished]
        assert llm.reset_prefix_cache(), "a block is still held"
    assert len(finished) == (1 if interruption == "abort" else 2)
    assert all(reference.error(output, cases[output.request_id].spans, 4) < 1e-3 for output in finished)


def test_without_prefix_caching_runs_exactly_and_says_so(tiny, reference, log):
    with engine(tiny("llama"), enable_prefix_caching=False) as llm:
        assert reference.error(CROWD[0].run(llm), [], 0) < 1e-3
    assert any("--enable-prefix-caching" in line for line in log)
