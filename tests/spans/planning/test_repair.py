"""Choosing gaps from scores, and which policy is the default."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.spans.planning import policies, repair


def test_the_best_windows_are_chosen_and_neighbours_join():
    scores = [0.0] * 40
    for position, score in {3: 99, 12: 5, 14: 4, 31: 3, 36: 1}.items():
        scores[position] = score
    probe = repair.Probe(38, [(10, 20), (21, 38)], 3 * repair.WINDOW)
    assert repair.choose_gaps(probe, scores) == [(10, 18), (29, 33)]


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.lists(st.integers(1, 900), min_size=2, max_size=6), st.integers(0, 2), st.integers(0, 99))
def test_gaps_stay_within_the_candidates_the_budget_and_the_limit_on_runs(lengths, between, seed):
    spans, position = [], 5
    for length in lengths:
        spans.append((position, position + length))
        position += length + between
    probe, generator = repair.plan_probe(spans, position + 9, 1.0), random.Random(seed)
    gaps = repair.choose_gaps(probe, [generator.random() for _ in range(position + 9)])
    chosen = [one for gap in gaps for one in range(*gap)]
    assert chosen == sorted(set(chosen))
    assert set(chosen) <= {one for span in spans[1:] for one in range(*span)}
    assert len(chosen) <= probe.budget <= round(sum(lengths) / 5)
    assert len(gaps) <= repair.MAX_RUNS


def test_sixteen_times_the_tokens_get_twice_the_budget():
    small, large = (repair.plan_probe([(0, n // 2), (n // 2, n)], n + 9, 1.0).budget for n in (1000, 16000))
    assert large == 2 * small


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "query_aware"),
        ({"VLLM_V1_SPANS_GAP_LENGTH": "32"}, "span_aware"),
        ({"VLLM_V1_SPANS_GAP_POLICY_ENABLE": "1"}, "span_aware"),
        ({"VLLM_V1_SPANS_GAP_POLICY_ENABLE": "0", "VLLM_V1_SPANS_GAP_LENGTH": "9"}, "none"),
    ],
)
def test_whoever_has_chosen_gaps_keeps_them(monkeypatch, variables, name):
    for variable in ("VLLM_V1_SPANS_GAP_LENGTH", "VLLM_V1_SPANS_GAP_POLICY_ENABLE"):
        monkeypatch.setenv(variable, variables.get(variable, ""))
    assert policies.default_name() == name


@pytest.mark.parametrize("effort", [0, -1, "2", True, float("nan")])
def test_a_bad_effort_is_refused_by_name(effort):
    with pytest.raises(ValueError, match=r"^effort "):
        policies.QueryAware(effort)
