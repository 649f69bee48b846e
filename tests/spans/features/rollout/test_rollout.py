"""Splicing a share of conversations, and what the metrics say of each side."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, passes, scheduler_of, text
from vllm_patches.spans.planning.question import Turns
from vllm_patches.spans.settings import TRANSIENT_SALT

OPEN, CLOSE, ANSWER = [3], [4], [5]
DOCUMENTS = [doc(number, 200) for number in range(4)]


def conversation(number, num_turns):
    first = [OPEN, text(number, 20), *DOCUMENTS[number % 2 :: 2], text("question", 12)]
    later = [
        CLOSE + ANSWER + text("answer", 9) + CLOSE + OPEN + text(turn, 12) for turn in range(num_turns - 1)
    ]
    return Case.of([1], *first, *later, CLOSE + ANSWER)


def teach_turns(llm):
    scheduler_of(llm).span_cache.admission.stager.turns = Turns(OPEN, CLOSE, (), CLOSE + ANSWER)


def test_a_share_of_conversations_is_spliced_and_each_stays_on_its_side(tiny):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_ROLLOUT": "0.3"}) as llm:
        teach_turns(llm)
        with passes(llm) as seen:
            sides = [[], [], []]
            for number, turn in ((number, turn) for number in range(40) for turn in range(3)):
                before = counter(llm, "side_requests", side="spliced")
                conversation(number, turn + 1).run(llm, max_tokens=1)
                sides[turn].append(counter(llm, "side_requests", side="spliced") > before)
        assert sides[0] == sides[1] == sides[2]
        assert 6 <= sum(sides[0]) <= 18
        num_held_back = counter(llm, "side_requests", side="held_back")
        assert num_held_back == counter(llm, "fallbacks", reason="rollout") == 120 - 3 * sum(sides[0])
        assert counter(llm, "side_computed_tokens") == sum(map(len, seen))


def test_what_stock_would_compute_is_what_it_does_compute_and_at_0_nothing_is_approximate(tiny):
    cases, totals = [conversation(number, turns) for number in range(12) for turns in (1, 2)], {}
    for share in "10":
        with engine(tiny("llama"), {"VLLM_V1_SPANS_ROLLOUT": share}) as llm:
            teach_turns(llm)
            outputs = [case.run(llm) for case in cases]
            totals[share] = {
                name: counter(llm, f"{name}_tokens") for name in ("side_stock", "side_computed", "forecast")
            }
            if share == "0":
                assert difference(outputs[-1], cases[-1].run(llm, marked=False, salt="exact")) < 1e-4
                assert counter(llm, "stored_tokens") == 0
                cases[0].run(llm, salt=f"{TRANSIENT_SALT}1")
                assert counter(llm, "stored_tokens") > 0
    on, off = totals.values()
    assert on["side_stock"] == off["side_stock"] == off["side_computed"] > 1.3 * on["side_computed"]
    assert off["forecast"] == pytest.approx(on["side_computed"], rel=0.35)


def test_requests_that_are_held_back_still_teach_discovery(tiny):
    with engine(tiny("llama"), {"VLLM_V1_SPANS_ROLLOUT": "0", "VLLM_V1_SPANS_DISCOVER": "1"}) as llm:
        for number in range(8):
            Case.of(text(number, 20), *DOCUMENTS[number % 2 :: 2], text(0, 12)).run(llm, marked=False)
        assert counter(llm, "side_requests", side="held_back") >= 3
        assert 0 < counter(llm, "forecast_tokens") < counter(llm, "side_computed_tokens")
