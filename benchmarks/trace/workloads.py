"""Generated conversations and agents. A conversation's documents and an agent's results are marked."""

import itertools
import random
from collections.abc import Callable, Iterator

from benchmarks.trace.prompts import Message, Sent, Template, made_up
from tests.spans.helpers import Doc

USERS, DOCUMENTS, LENGTH, TURNS = 10, 8, 400, 5
_SESSIONS, _AGENT_TURNS, _NUM_TOOLS, _CHANGES_AT = 4, 16, 8, 7


def conversations(template: Template, seed: int) -> list[Sent]:
    """Users take turns, each asking about documents of their own."""
    talks: list[list[Message]] = [[("system", [made_up("system", 23)])] for _ in range(USERS)]
    sent = []
    for turn, (user, talk) in itertools.product(range(TURNS), enumerate(talks)):
        documents = [Doc(made_up((seed, user, number), LENGTH)) for number in range(DOCUMENTS) if not turn]
        talk.append(("user", [*documents, made_up((seed, user, turn, "question"), 20)]))
        answer = made_up((seed, user, turn, "answer"), 20)
        sent.append(Sent(template.chat(talk), [*answer, 0]))
        talk.append(("assistant", [answer]))
    return sent


def chats_with_retrieval(template: Template, is_in_system: bool, seed: int) -> list[Sent]:
    """Each turn draws 6 of 100 documents. They replace the system prompt's, or come with the question."""
    corpus, generator = [Doc(made_up((seed, number), 250)) for number in range(100)], random.Random(seed)
    sent = []
    for user in range(4 * USERS):
        history: list[Message] = []
        for turn in range(TURNS):
            drawn, answer = generator.sample(corpus, 6), made_up((seed, user, turn, "answer"), 100)
            history.append(("user", [*drawn * (not is_in_system), made_up((seed, user, turn), 20)]))
            system = ("system", [made_up("system", 23), *drawn * is_in_system])
            sent.append(Sent(template.chat([system, *history]), [*answer, 0]))
            history.append(("assistant", [answer]))
    return sent


class _Agent:
    """It calls a tool in each turn. A subclass does something to its history before it sends a turn."""

    def __init__(self, seed: object) -> None:
        self.seed, self.tools = seed, [made_up(("tool", number), 120) for number in range(_NUM_TOOLS)]
        self.task = made_up((seed, "task"), 60)
        self.calls: list[tuple[list[int], list[int]]] = []

    def messages(self) -> list[Message]:
        history = (one for call, result in self.calls for one in (("assistant", [call]), ("tool", [result])))
        return [("system", [made_up("instructions", 600), *self.tools]), ("user", [self.task]), *history]

    def clear(self, count: int) -> None:
        self.calls[:count] = [(call, made_up("cleared", 3)) for call, _ in self.calls[:count]]


def _grows(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    yield agent.messages()


def _prunes_once(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    agent.clear(2 * (turn >= _CHANGES_AT))
    yield agent.messages()


def _prunes_each_turn(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    agent.clear(max(turn - _CHANGES_AT + 1, 0))
    yield agent.messages()


def _summarises(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    if len(agent.calls) == _CHANGES_AT:
        agent.task, agent.calls = made_up((agent.seed, turn, "summary"), 200), agent.calls[-2:]
    yield agent.messages()


def _retries(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    """Now the same prompt again, and now with another result."""
    yield agent.messages()
    if turn % 3 == 2:
        agent.calls[-1] = (agent.calls[-1][0], Doc(made_up((agent.seed, turn, "again"), 400)))
    if turn % 3:
        yield agent.messages()


def _drops_a_tool(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    tools = agent.tools
    agent.tools = tools[:2] + tools[3:] if turn == _CHANGES_AT else tools
    yield agent.messages()
    agent.tools = tools


def _adds_tools(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    if turn % _CHANGES_AT == _CHANGES_AT - 1:
        agent.tools = [*agent.tools, made_up((agent.seed, turn, "tool"), 120)]
    yield agent.messages()


def _starts_anew(agent: _Agent, turn: int) -> Iterator[list[Message]]:
    """Each turn is a new task, and in time the instructions get a new opening."""
    opening = made_up(("opening", turn // _CHANGES_AT), 100)
    (_, system), *_ = agent.messages()
    yield [("system", [opening, *system]), ("user", [made_up((agent.seed, turn, "task"), 200)])]


AGENTS: dict[str, Callable[[_Agent, int], Iterator[list[Message]]]] = {
    "grows": _grows,
    "prunes once": _prunes_once,
    "prunes each turn": _prunes_each_turn,
    "summarises": _summarises,
    "retries": _retries,
    "drops a tool for a turn": _drops_a_tool,
    "adds tools": _adds_tools,
    "changes its opening": _starts_anew,
}


def agents(template: Template, name: str, seed: int) -> list[Sent]:
    """A few sessions, one after the other. No result comes twice."""
    sent = []
    for session in range(_SESSIONS):
        agent = _Agent((seed, name, session))
        for turn in range(_AGENT_TURNS):
            call = made_up((agent.seed, turn, "call"), 30)
            sent += (Sent(template.chat(one), [*call, 0]) for one in AGENTS[name](agent, turn))
            agent.calls.append((call, Doc(made_up((agent.seed, turn, "result"), 400))))
    return sent
