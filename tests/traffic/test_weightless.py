import pytest

from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import count_tokens, difference
from vllm_patches.traffic.weightless import usual_gaps


@pytest.mark.parametrize("length", [100, 150, 400])
def test_a_follow_up_is_taken_to_repair_some_of_its_documents_whatever_their_length(length):
    spans = [(start, start + length) for start in range(20, 20 + 6 * length, length)]
    end = spans[-1][1]
    unrepaired = difference(spans, usual_gaps(repair.Probe(end, spans), None, [], []))
    gaps = usual_gaps(repair.Probe(end + 40, []), None, spans, unrepaired)
    assert count_tokens(gaps) == repair.USUAL_IN_A_FOLLOW_UP
    assert not difference(gaps, unrepaired)
