"""The parts of the span cache that need no vLLM."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.spans import GapPolicy, register_gap_policy
from vllm_patches.spans.planning import intervals, policies, segments
from vllm_patches.spans.planning.keys import ApproximateHasher, Document
from vllm_patches.spans.planning.proposal import walk
from vllm_patches.spans.planning.segments import LoadedSegment, SplicedSegment
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.prompt.markers import Marked

quick = settings(derandomize=True, max_examples=200, database=None, deadline=None)
edges = st.lists(st.integers(0, 60), unique=True).map(sorted)


def pairs(points):
    return list(zip(points[::2], points[1::2], strict=False))


def covered(parts):
    return {position for start, end, *_ in parts for position in range(start, end)}


def test_span_ends_at_the_next_start_of_either_kind_or_with_the_prompt():
    found = markers.read({"span_starts": [2, 10, 30], "cross_span_starts": [1, 20]}, 50)
    assert [(span.start, span.end) for span in found.spans] == [(2, 10), (10, 20), (30, 50)]


def test_numpy_indices_and_a_huge_gap_become_plain_numbers():
    found = markers.read({"span_starts": np.array([2, 5]), "gap_length": 10**30}, 9)
    assert markers.write(found) == {"span_starts": [2, 5], "cross_span_starts": [9], "gap_length": 9}
    assert type(found.spans[0].start) is int


@pytest.mark.parametrize("key", ["span_starts", "cross_span_starts"])
@pytest.mark.parametrize(
    "value", [[-1], [51], [5, 5], [9, 3], [1.0], ["3"], [True], [None], [[1]], 3, "3", {3: 4}]
)
def test_bad_indices_are_refused_by_name(key, value):
    with pytest.raises(ValueError, match=f"^{key} "):
        markers.read({key: value}, 50)


@pytest.mark.parametrize("value", [-1, 1.5, "8", True, [8]])
def test_bad_gap_length_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r"^gap_length "):
        markers.read({"gap_length": value}, 50)


def test_the_limit_on_spans_is_exact():
    assert len(markers.read({"span_starts": list(range(4096))}, 5000).spans) == 4096
    with pytest.raises(ValueError, match=r"span_starts has 4097 .* 4096"):
        markers.read({"span_starts": list(range(4097))}, 5000)


@quick
@given(edges, edges)
def test_splices_are_the_spans_less_gaps_and_the_prompts_ends(spans, gaps):
    spans = [Marked(start, end, head=[7]) for start, end in pairs(spans)]
    found = segments.spliced_segments(spans, pairs(gaps), 60, num_anchor_tokens=3)
    assert covered(found) == covered((s.start, s.end) for s in spans) - covered(pairs(gaps)) - {0, 59}
    assert all(segment.offset - 4 == segment.start - spans[segment.span].start for segment in found)


@quick
@given(edges, st.integers(1, 70), st.integers(1, 5))
def test_walks_compute_everything_else_once_in_order_and_within_budget(points, tokens, rows):
    found = [LoadedSegment(start, end) for start, end in pairs(points)]
    at, first, computed = 0, 0, []
    while at < 61:
        step = walk(found, first, at, 61, tokens, rows, lambda index: True)
        assert step.end > at
        assert len(step.runs) <= rows
        assert len(covered(step.runs)) <= tokens
        computed += sorted(covered(step.runs))
        at, first = step.end, step.passed.stop
    assert computed == sorted(set(range(61)) - covered(found))


@pytest.mark.parametrize(
    "gaps", [None, "12", [(5, 3)], [(4, 8), (6, 9)], [(-1, 2)], [(1.0, 2)], [(99, 100)], [3]]
)
def test_nonsense_is_not_a_list_of_gaps(gaps):
    with pytest.raises((TypeError, ValueError)):
        intervals.checked(gaps, 50)


def test_a_source_key_tells_real_tokens_from_filler_and_one_tenant_from_another():
    keys = [
        Document(tokens, tenant, 4).key
        for tokens, tenant in (([1, 2], b""), ([1, 2, 0], b""), ([1, 2], b"x"))
    ]
    assert len(set(keys)) == 3


def test_hashes_do_not_depend_on_when_tokens_arrived():
    def hashes(*lengths):
        hasher = ApproximateHasher(
            [SplicedSegment(1, 7, 0, 3), SplicedSegment(7, 9, 0, 3)], {0: Document([5] * 9, b"", 4)}, 4, b""
        )
        request = SimpleNamespace(block_hashes=[])
        for length in lengths:
            request.all_token_ids, request.num_tokens = list(range(length)), length
            request.block_hashes += hasher(request)
        return request.block_hashes

    assert len(set(hashes(20))) == 5
    assert hashes(20) == hashes(10, 11, 12, 17, 20)


def test_policy_mistakes_list_what_is_valid():
    with pytest.raises(ValueError, match="none, query_aware, span_aware"):
        policies.find("spanaware")
    with pytest.raises(ValueError, match=r"'gap'.*valid keys: gap_length"):
        policies.create("span_aware", policies.SpanAware, {"gap": 3})
    with pytest.raises(ValueError, match="cannot be loaded"):
        policies.find("json:JSONDecoder")
    with pytest.raises(TypeError, match="get_gaps"):
        register_gap_policy("abstract", GapPolicy)
    with pytest.raises(ValueError, match="other than"):
        register_gap_policy("none", policies.SpanAware)
