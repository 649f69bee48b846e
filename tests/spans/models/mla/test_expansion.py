"""When runs cost too much, on a backend that expands the context for each."""

import pytest

from vllm_patches.spans.models.mla import expansion
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment
from vllm_patches.spans.planning.stages import Stage


def plan_of(num_spans, span_length, run_length, probed=False):
    """Each span follows a run, and a question of 20 tokens follows them all."""
    period = run_length + span_length
    spans = [(run_length + number * period, (number + 1) * period) for number in range(num_spans)]
    segments = [SplicedSegment(start, end, number, 0) for number, (start, end) in enumerate(spans)]
    length = num_spans * period + 20
    probe = repair.Probe(spans[-1][1], spans, max_runs=expansion.MAX_PROBED_RUNS)
    return Plan(length, segments, spans, stage=Stage(run_length, length, probe) if probed else None)


@pytest.mark.parametrize(
    ("plan", "pays"),
    [
        pytest.param(plan_of(20, 200, 4), True, id="20 runs"),
        pytest.param(plan_of(100, 40, 4), False, id="100 runs"),
        pytest.param(plan_of(100, 40, 1), True, id="runs of one token expand nothing"),
        pytest.param(plan_of(100, 1000, 4), True, id="a long prompt costs stock more"),
        pytest.param(plan_of(15, 200, 4, probed=True), True, id="15 runs, twice, and a probe's"),
        pytest.param(plan_of(30, 200, 4), True, id="30 runs"),
        pytest.param(plan_of(30, 200, 4, probed=True), False, id="30 runs, twice, and a probe's"),
    ],
)
def test_runs_pay_while_their_expansions_cost_less_than_the_spliced_tokens_would(plan, pays):
    assert expansion.pays(plan) == pays
