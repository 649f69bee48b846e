"""Cases that need vLLM's real scheduler, but no model."""

import pytest

from tests.spans.helpers import Case, doc, engine, scheduler_of, text
from vllm_patches.spans.planning.policies import SpanAware


@pytest.fixture(scope="module")
def configs(tiny):
    with engine(tiny("llama"), max_model_len=512) as llm:
        return scheduler_of(llm).vllm_config, scheduler_of(llm).kv_cache_config


def run(simulation, request):
    """The rows of each step, once the request has given the tokens that its KV should give."""
    rows = []
    simulation.scheduler.add_request(request)
    while simulation.scheduler.has_unfinished_requests():
        assert len(rows) < 100
        simulation.schedule()
        rows.append(len(simulation.in_flight[0][1].req_ids))
        simulation.deliver()
    expected = simulation.expected[request.request_id][request.num_prompt_tokens - 1 : -1]
    assert list(request.output_token_ids) == [signature % 500 for signature in expected]
    return rows


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("fails_at", [5, 60, 100, 190])
def test_a_failed_load_with_holes_is_recomputed(configs, fails_at, rows, is_async):
    from tests.spans.simulation import Simulation, make_request, make_scheduler

    scheduler = make_scheduler(*configs, 40, connector=True, max_num_seqs=rows)
    simulation, request = Simulation(scheduler), make_request("failing", text(0, 196), None, 3)
    request.load, request.fails_at = (192, [(20, 37), (90, 96), (150, 170)], is_async), fails_at
    simulation.expect(request, [], None)
    run(simulation, request)
    assert not hasattr(request, "fails_at"), "nothing failed"
    # Whatever it left in the prefix cache must be right too.
    again = make_request("again", text(0, 196), None, 3)
    again.load = (0, [], False)
    simulation.expect(again, [], None)
    run(simulation, again)
    pool = scheduler.kv_cache_manager.block_pool
    assert (pool.get_num_free_blocks(), scheduler.span_cache.states) == (39, {})


@pytest.mark.parametrize(("limit", "most_rows"), [(None, 10), (3 * 340, 4), (0, 1)])
def test_extra_rows_times_the_prompt_stay_within_the_attention_backends_limit(configs, limit, most_rows):
    from tests.spans.simulation import (
        ANCHOR,
        Simulation,
        attach,
        make_request,
        make_scheduler,
    )

    scheduler = make_scheduler(*configs, 200, spans=False, max_num_seqs=16)
    attach(scheduler, SpanAware(4), ANCHOR, limit)
    case = Case.of(text(0, 10), *(doc(n, 40) for n in range(8)), text(1, 10))
    simulation, request = Simulation(scheduler), make_request("many", case.tokens, case.markers)
    simulation.expect(request, case.spans, 4)
    assert max(run(simulation, request)) == most_rows


def test_the_anchor_is_computed_once_for_a_tenant(configs):
    from tests.spans.simulation import ANCHOR, Simulation, make_request, make_scheduler

    simulation, stored = Simulation(make_scheduler(*configs, 200)), []
    for number, salt in enumerate([None, None, "tenant"]):
        case = Case.of(*(doc((number, n), 40) for n in range(5)), text(1, 10))
        request = make_request(str(number), case.tokens, case.markers | {"gap_length": 4}, cache_salt=salt)
        simulation.expect(request, case.spans, 4)
        assert len(run(simulation, request)) == 2, "the anchor took a step of its own"
        stored.append(simulation.counts.pop("stored_tokens"))
    # Only whole blocks are shared. The anchor's last 4 tokens are in each source's first block.
    own = 5 * (len(ANCHOR) - 16 + 40)
    assert stored == [16 + own, own, 16 + own]


def test_scores_for_an_aborted_request_are_not_taken_for_its_successors(configs):
    from vllm.v1.request import RequestStatus

    from tests.spans.simulation import Simulation, make_request, make_scheduler

    simulation = Simulation(make_scheduler(*configs, 200, async_scheduling=True))
    cases = [Case.of(text(n, 5), doc(0, 40), doc(1, 40), text(n, 9 + n)) for n in range(3)]
    requests = [
        make_request(name, case.tokens, case.markers) for name, case in zip("abb", cases, strict=True)
    ]
    simulation.expect(requests[0], cases[0].spans, None)
    run(simulation, requests[0])
    simulation.expect(requests[1], cases[1].spans, None)
    simulation.scheduler.add_request(requests[1])
    simulation.schedule()
    simulation.scheduler.finish_requests("b", RequestStatus.FINISHED_ABORTED)
    simulation.expect(requests[2], cases[2].spans, None)
    simulation.scheduler.add_request(requests[2])
    simulation.deliver()
    assert simulation.scheduler.span_cache.states["b"].scores is None
