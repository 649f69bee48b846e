"""Which stages a conversation has."""

import pytest

from tests.spans.helpers import Case, doc, text
from tests.spans.passes import TURNS, first_turn, next_turn
from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.planning import staging
from vllm_patches.spans.planning.policies import QueryAware
from vllm_patches.spans.prompt.markers import Marked

FIRST = first_turn(doc(0, 300), doc(1, 300), text(0, 12))


def staged(case, can_revise=True, first_length=0):
    prompt = staging.Prompt(
        case.tokens, [Marked(*one) for one in case.spans], seen=staging.Seen(0, first_length)
    )
    return staging.Stager(1, 1, can_revise, TURNS).plan(QueryAware(), prompt)


def with_result(case, result):
    added = Case.of([*case.tokens, *text("call", 9)], TURNS.closing, [6], result, TURNS.reply)
    return Case(added.tokens, case.spans + added.spans)


def test_a_later_turn_plans_the_earlier_ones_as_they_were():
    case, stages = FIRST, staged(FIRST).stages
    # The answer quotes a document, and the last turn brings a twin of one.
    for parts in ([text(1, 9)], [doc(2, 300), text(2, 9)], [doc(0, 300), text(3, 9)]):
        case = next_turn(case, doc(1, 300)[:200], *parts)
        *earlier, last = staged(case).stages
        assert earlier == stages
        assert (last.start, last.end) == (len(case.tokens) - sum(map(len, parts)) - 2, len(case.tokens))
        stages = [*earlier, last]
    assert [len(stage.segments) for stage in stages] == [2, 0, 1, 0]


def test_an_answer_that_the_template_has_begun_is_no_part_of_the_stage():
    assert staged(Case([*FIRST.tokens, 11, 12, 13], FIRST.spans)).stages == staged(FIRST).stages


def test_a_templates_tokens_within_a_span_end_no_turn():
    quoting = doc(0, 300)
    quoting[100:102] = TURNS.reply
    assert len(staged(first_turn(doc(1, 300), quoting, text(0, 12))).stages) == 1


def test_follow_ups_about_a_lone_document_need_no_probe():
    assert staged(next_turn(first_turn(doc(0, 300), text(0, 12)), text(1, 9), text(2, 12))).stages == []


def test_where_earlier_turns_cannot_be_revised_there_is_one_stage():
    assert len(staged(next_turn(FIRST, text(1, 9), text(2, 12)), can_revise=False).stages) == 1


def test_turns_from_before_the_spans_were_found_are_one_stage():
    second = next_turn(FIRST, text(1, 9), text(2, 12))
    third = next_turn(second, text(3, 9), text(4, 12))
    ends = [stage.end for stage in staged(third, first_length=len(second.tokens)).stages]
    assert ends == [len(second.tokens), len(third.tokens)]


@pytest.mark.parametrize(("length", "num_spliced"), [(2047, 1), (2048, 2)])
def test_an_agents_later_results_are_spliced_only_if_they_are_long(length, num_spliced):
    case = with_result(with_result(first_turn(text(0, 80)), doc(0, 600)), doc(1, length))
    assert len(staged(case).spans) == num_spliced


def test_the_limits_on_turns():
    case = FIRST
    for number in range(staging.MAX_STAGES - 1):
        case = next_turn(case, [11], doc((number, "new"), 100 * (number < 40)), text(number, 9))
    case = Case(case.tokens, [(start, end) for start, end in case.spans if start < end])
    assert sum(bool(stage.segments) for stage in staged(case).stages) == staging.MAX_STAGES_WITH_SPANS
    with pytest.raises(Fallback) as refusal:
        staged(next_turn(case, [11], text(0, 9)))
    assert refusal.value.reason is FallbackReason.TOO_MANY_TURNS
