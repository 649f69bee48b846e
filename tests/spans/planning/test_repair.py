"""Choosing gaps from scores, and which policy is the default."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.spans.planning import policies, repair
from vllm_patches.spans.planning.intervals import subtract

SPANS = [(10, 500), (501, 1000)]
HEADS = {*range(10, 18), *range(501, 509)}


def chosen(peaks, effort=1.0, length=1016, background=0.001):
    scores = [peaks.get(position, background) for position in range(length)]
    gaps = repair.choose_gaps(repair.plan_probe(SPANS, repair.Asked(1000), effort), scores)
    return gaps and {position for gap in gaps for position in range(*gap)}


def test_every_spans_head_is_repaired_and_the_attention_that_it_draws_spreads_nowhere():
    assert chosen({10: 0.9, 501: 0.9, 1005: 0.9}) == HEADS


def test_a_peak_brings_its_neighbours_and_a_higher_one_more_of_them():
    low, high = (chosen({200: height}) - HEADS for height in (0.3, 0.9))
    assert {199, 200, 201} <= low < high < set(range(190, 210))


def test_the_scores_set_the_budget_and_effort_scales_it():
    one, ten = (len(chosen(dict.fromkeys(range(50, 450, step), 0.5)) - HEADS) for step in (400, 40))
    assert ten == 10 * one
    assert len(chosen(dict.fromkeys(range(50, 450, 40), 0.5), effort=2) - HEADS) == 2 * ten


def test_a_long_question_needs_a_higher_score():
    assert chosen({200: 0.15}, length=1100) == HEADS != chosen({200: 0.15})


def test_a_question_that_is_only_echoed_needs_a_lower_score():
    scores = [0.1 * (position == 200) for position in range(1016)]
    own, echoed = (repair.Probe(1000, SPANS, ends_in_question=is_last) for is_last in (True, False))
    assert repair.choose_gaps(own, scores) == repair.heads(SPANS) != repair.choose_gaps(echoed, scores)


def test_repair_will_not_do_where_attention_is_spread_over_most_of_the_spans():
    assert chosen({}, background=0.05) is None
    assert chosen(dict.fromkeys(range(100, 400), 0.05)) > set(range(110, 390))


def test_a_model_that_scores_everything_higher_gets_a_bounded_repair():
    generator = random.Random(0)
    by_sentence = [generator.lognormvariate(-4, 1.3) for _ in range(34)]
    scores = {position: by_sentence[position // 30] for position in range(1000)}
    two, eight = (chosen({key: factor * score for key, score in scores.items()}) for factor in (2, 8))
    assert two == eight is not None


def test_a_later_turn_adds_only_clear_peaks_that_are_not_repaired_yet():
    peaks = {100: 0.9, 200: 0.9, 300: 0.2}
    scores = [peaks.get(position, 0.02) for position in range(1100)]
    ((start, end),) = repair.choose_gaps(repair.Probe(1084, ()), scores, SPANS, [(150, 500), (509, 1000)])
    assert 190 < start < 200 < end < 210


def test_only_a_lone_span_behind_a_short_lead_and_before_the_question_needs_no_probe():
    assert repair.plan_probe([(20, 900)], repair.Asked(900, (5, 6, 7, 8)), 1.0) is None
    assert repair.plan_probe([(20, 900)], repair.Asked(900, (5, 6, 7, 8), False), 1.0).candidates == [
        (20, 896)
    ]
    assert repair.plan_probe([(200, 900)], repair.Asked(900), 1.0)


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.lists(st.integers(16, 900), min_size=2, max_size=6), st.integers(0, 2), st.integers(0, 99))
def test_gaps_stay_within_the_spans_and_the_limits_on_tokens_and_runs(lengths, between, seed):
    spans, position = [], 5
    for length in lengths:
        spans.append((position, position + length))
        position += length + between
    probe, generator = repair.plan_probe(spans, repair.Asked(spans[-1][1]), 1.0), random.Random(seed)
    peaks = [position for position in range(position + 9) if generator.random() < seed / 2000]
    gaps = repair.choose_gaps(probe, [0.5 * (one in peaks) for one in range(position + 9)])
    if gaps is None:
        assert 16 * (len(peaks) + len(spans)) > sum(lengths) / 2
        return
    repaired = [one for gap in gaps for one in range(*gap)]
    assert repaired == sorted(set(repaired))
    open_to_choice = {one for start, end in spans for one in range(start + repair.HEAD, end)}
    assert open_to_choice & set(peaks) <= set(repaired) <= {one for span in spans for one in range(*span)}
    assert len(repaired) <= sum(lengths) / 2
    assert sum(len(list(subtract(*span, gaps))) for span in spans) <= len(spans) + repair.MAX_RUNS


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
