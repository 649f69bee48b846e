"""What agents and chats do to a prompt from one turn to the next."""

import pytest

from tests.spans.features.discovery.traffic import (
    Traffic,
    assistant,
    joined,
    prose,
    question,
    system,
    tool,
    user,
)

RESULTS = [prose(("result", number), 200) for number in range(6)]
INSTRUCTIONS = prose("instructions", 200)


def turn(number, result=None):
    call = {
        "id": str(number),
        "type": "function",
        "function": {"name": "read", "arguments": {"page": number}},
    }
    return [
        user(question(number)),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": str(number), "content": result or RESULTS[number]},
        assistant(prose(("answer", number), 10)),
    ]


def chat(*turns, opening=INSTRUCTIONS, **options):
    messages = [
        system(opening),
        *(message for one in turns for message in one),
        user(question(len(str(turns)))),
    ]
    return {"messages": messages, **options}


def results_in(sources):
    """The tool results that are a source by themselves."""
    return [
        n
        for one in sources
        for n, text in enumerate(RESULTS)
        if text[:-1] in one and len(one) < len(text) + 50
    ]


@pytest.fixture(params=[None, 1.0], ids=["fixed gaps", "probing"])
def agent(request):
    """It has been through four turns, each message of which was sent as it came."""
    to, messages = Traffic(probe_effort=request.param), [system(INSTRUCTIONS)]
    for message in (message for number in range(4) for message in turn(number)):
        messages.append(message)
        assert to.send(messages=messages) == []
    return to


def test_a_conversation_that_only_grows_has_no_spans_even_where_it_repeats_itself(agent):
    turns = [turn(number) for number in range(4)]
    for again in (turn(1), turn(4, RESULTS[0] + RESULTS[2]), turn(1)):
        turns.append(again)
        assert agent.send(**chat(*turns)) == []


def test_a_history_that_is_changed_once_and_then_grows_stays_exact(agent):
    turns = [turn(0, "[cleared]"), turn(1), turn(2), turn(3)]
    assert agent.send(**chat(*turns)) == []
    assert agent.send(**chat(*turns, turn(4))) == []


def test_dropping_old_turns_again_leaves_the_others_as_spans(agent):
    assert agent.send(**chat(turn(1), turn(2), turn(3))) == []
    assert results_in(agent.send(**chat(turn(2), turn(3), turn(4, "Not found.")))) == [2, 3]


def test_a_summary_in_place_of_old_turns_is_computed(agent):
    agent.send(**chat(turn(1), turn(2), turn(3)))
    sources = agent.send(**chat([user(f"So far: {prose('summary', 80)}")], turn(2), turn(3)))
    assert results_in(sources) == [2, 3]
    assert not any(prose("summary", 80)[20:60] in source for source in sources)


def test_behind_a_changing_timestamp_the_same_sources_serve_every_turn(agent):
    turns, stored = [turn(number) for number in range(4)], []
    assert agent.send(**chat(*turns, opening=f"It is 09:45.\n{INSTRUCTIONS}")) == []
    for minute in range(3):
        sources = agent.send(**chat(*turns, opening=f"It is 10:{17 * minute:02}.\n{INSTRUCTIONS}"))
        assert INSTRUCTIONS[:-1] in sources[0]
        assert results_in(sources) == [0, 1, 2, 3, 4][: max(4, 3 + minute)]
        assert not any("10:" in source for source in sources)
        assert set(stored) <= set(sources)
        turns.append(turn(4 + minute % 2))
        stored = sources


def test_tool_results_that_move_are_spans(agent):
    moved = [turn(number, RESULTS[result]) for number, result in ((5, 3), (6, 0), (7, 2))]
    assert results_in(agent.send(**chat(*moved))) == [3, 0, 2]


def test_what_is_kept_of_a_truncated_result_is_a_span_and_the_whole_result_stays_one(agent):
    agent.send(**chat(turn(2), turn(1), turn(3)))
    kept = RESULTS[1][: len(RESULTS[1]) // 2]
    sources = agent.send(**chat(turn(3), turn(1, f"{kept}... [truncated]"), turn(2)))
    assert any(kept[:-100] in source and len(source) < len(kept) + 50 for source in sources)
    assert results_in(agent.send(**chat(turn(1), turn(3), turn(2)))) == [1, 3, 2]


def test_tools_that_keep_changing_leave_the_history_as_spans(agent):
    assert agent.send(**chat(*map(turn, range(4)), tools=[tool(0)])) == []
    assert results_in(agent.send(**chat(*map(turn, range(4)), tools=[tool(1)]))) == [0, 1, 2, 3]


def test_short_messages_are_spans_together():
    to = Traffic()
    messages = [make(prose((make.__name__, number), 1)) for number in range(20) for make in (user, assistant)]
    for day in ("Sunday", "Monday"):
        to.send(**chat(messages, opening=f"It is {day}."))
    tokens = to.tokens(**chat(messages, [user("And?"), assistant("No more.")], opening="It is Tuesday."))
    assert sum(span.end - span.start for span in to.spans(tokens)) > 0.75 * len(tokens)


@pytest.fixture(params=[None, 1.0], ids=["fixed gaps", "probing"])
def spliced(request):
    """A chat that has had two documents spliced, and has one that was new: the index, messages and spans."""
    to = Traffic(probe_effort=request.param)
    to.send(**joined(RESULTS[:3], question(0)))
    messages = joined([RESULTS[2], RESULTS[1], RESULTS[4][:400], RESULTS[0]], question(1))["messages"]
    spans = to.spans(to.tokens(messages=messages))
    assert len(spans) == 3
    return to, messages, spans


def test_a_retry_gets_the_same_spans(spliced):
    to, messages, spans = spliced
    assert [to.spans(to.tokens(messages=messages)) for _ in range(3)] == [spans] * 3


def test_follow_ups_keep_the_spans_of_the_first_turn_and_the_history_stays_ordinary_text(spliced):
    to, messages, spans = spliced
    for number in range(3):
        messages += [assistant(prose(number, 80)), user(question(number + 2))]
        assert to.spans(to.tokens(messages=messages)) == spans
