"""One step's proposal and a request's phases, without vLLM."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.plan import Plan, plan_load
from vllm_patches.spans.planning.progress import Event, Phase, Progress
from vllm_patches.spans.planning.proposal import Budget, propose
from vllm_patches.spans.planning.segments import LoadedSegment, SplicedSegment

DOCUMENTS = {0: Document([1] * 101, b"", 16), 1: Document([2] * 78, b"", 16)}
PLAN = Plan(209, [SplicedSegment(55, 123, 0, 33), SplicedSegment(155, 200, 1, 33)], documents=DOCUMENTS)
NEW = Progress(Phase.WAITING, 0, 209)


def source(span, computed):
    document = DOCUMENTS[span]
    return SimpleNamespace(
        is_being_fetched=False,
        waits_for_blocks=False,
        document=document,
        anchor=None,
        num_computed_tokens=computed,
        ready=computed == len(document.tokens),
    )


def test_a_warm_request_takes_one_step():
    proposal = propose(PLAN, NEW, Budget(512, 8), {0: source(0, 101), 1: source(1, 78)})
    assert proposal.walk == ([(0, 55), (123, 155), (200, 209)], range(2), 209)
    assert (proposal.num_tokens, proposal.num_extra_rows, proposal.is_last) == (96, 2, True)


def test_the_walk_stops_at_a_missing_source_and_the_rest_of_the_budget_computes_it():
    proposal = propose(PLAN, NEW, Budget(100, 8), {0: source(0, 101), 1: source(1, 16)})
    assert (proposal.walk.end, proposal.num_tokens, proposal.is_last) == (155, 100, False)
    assert proposal.source_ends == {DOCUMENTS[1].key: 16 + 100 - 87}


def test_a_request_waits_for_a_source_that_another_is_computing():
    progress = Progress(Phase.PREFILLING, 155, 209)
    assert propose(PLAN, progress, Budget(100, 8, {DOCUMENTS[1].key}), {1: source(1, 0)}).num_tokens == 0


def test_a_load_goes_back_to_its_first_hole():
    plan = plan_load(212, 212, [(20, 37), (90, 96)], 208)
    proposal = propose(plan, Progress(Phase.LOADING, 208, 212), Budget(512, 8), {})
    assert proposal.walk.runs == [(20, 37), (90, 96), (208, 212)]


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.integers(1, 250), st.integers(1, 4), st.integers(0, 100))
def test_a_plan_with_both_kinds_of_segment_computes_the_rest_once_within_budget(tokens, rows, stored):
    plan = Plan(209, [LoadedSegment(8, 40), PLAN.segments[0], LoadedSegment(123, 130)], documents=DOCUMENTS)
    progress, computed, is_last = NEW, [], False
    while not is_last:
        leases = {1: source(0, stored)} if progress.num_computed_tokens < 123 else {}
        proposal = propose(plan, progress, Budget(tokens, rows), leases)
        assert 0 < proposal.num_tokens <= tokens
        assert proposal.num_extra_rows < rows
        assert 1 not in proposal.walk.passed or stored == 101
        computed += [position for start, end in proposal.walk.runs for position in range(start, end)]
        stored, is_last = proposal.source_ends.get(DOCUMENTS[0].key, stored), proposal.is_last
        progress = Progress(Phase.PREFILLING, proposal.walk.end, 209)
    assert computed == [*range(8), *range(40, 55), *range(130, progress.num_computed_tokens)]


def test_only_a_request_with_segments_ahead_or_a_placeholder_needs_a_proposal():
    at_the_end = {phase: Progress(phase, 208, 209).needs_proposal(PLAN) for phase in Phase}
    assert {phase for phase, needs in at_the_end.items() if needs} == set(Phase) - {
        Phase.WAITING,
        Phase.ORDINARY,
    }
    assert NEW.needs_proposal(PLAN)


def test_an_impossible_transition_is_an_error():
    assert Phase.WAITING.after(Event.BLOCKS_ALLOCATED).after(Event.PREEMPTED) is Phase.WAITING
    with pytest.raises(RuntimeError, match=r"SEGMENTS_PASSED .* LOADING"):
        Phase.LOADING.after(Event.SEGMENTS_PASSED)
