"""A real model's scores, recorded once and then given to probes that have no model.

A recording is a probe's score for each token that was open to repair, in order. A probe in the replay gets a
recording of the same turn and of about its question's length, stretched over its own open tokens.
"""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.trace.prompts import Message, Part, Template
from benchmarks.trace.real_text import RealText
from tests.spans.helpers import Case, Doc
from vllm_patches.bench.engine import Engine
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import Interval, difference
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.prompt.builder import Prompt

REQUESTS, CONVERSATIONS, AGENTS, TURNS = 24, 4, 1, 5
# Few, so that the model computes each once.
_NUM_PASSAGES = 12
# A request draws from this many recordings, the nearest to it.
_NEAREST = 4


class Recording(NamedTuple):
    """`conversation` is -1 for a request of the trace. The last are agents', whose follow-ups are results."""

    conversation: int
    turn: int
    question_length: int
    scores: Sequence[float]


def as_prompt(case: Case) -> Prompt:
    return Prompt(case.tokens, case.markers if case.spans else {})


def record(engine: Engine, trace: Sequence[Sequence[Part]], squad: Path, seed: int) -> list[Recording]:
    template, generator = Template(engine.llm.get_tokenizer()), random.Random(seed)
    text, recordings = RealText(squad, template, seed), []

    def probe(case: Case, conversation: int, turn: int) -> None:
        with mock.patch.object(repair, "choose_gaps", wraps=repair.choose_gaps) as choose:
            engine.run([as_prompt(case)])
        for asked, scores, earlier, _ in (call.args for call in choose.call_args_list[-1:]):
            found = np.round(scores, 5)[_open_positions([*earlier, *asked.stretches])].tolist()
            recordings.append(Recording(conversation, turn, len(scores) - asked.question_start, found))

    usual = [parts for parts in trace if [part.kind for part in parts].count("passage") == 6]
    usual = [parts for parts in usual if all(part.kind != "web" for part in parts)]
    system = [part for part in usual[0] if part.kind == "system"]
    passages = list(dict.fromkeys(part for parts in usual for part in parts if part.kind == "passage"))
    passages = generator.sample(passages, _NUM_PASSAGES)
    for parts in generator.sample(usual, REQUESTS):
        rest = [part for part in parts if part.kind in ("history", "question")]
        probe(text.request([*system, *generator.sample(passages, 6), *rest]), -1, 0)
    documents = [Part("passage", -number - 1, 400) for number in range(_NUM_PASSAGES)]
    for conversation in range(CONVERSATIONS + AGENTS):
        shown = generator.sample(documents, 8)
        messages: list[Message] = []
        for turn, about in enumerate(generator.sample(shown, TURNS)):
            question, answer = text.ask(about, conversation)
            if turn and conversation >= CONVERSATIONS:
                messages.append(("tool", [text.text(Part("passage", -100 * conversation - turn, 400))]))
            else:
                messages.append(("user", [*(Doc(text.text(one)) for one in shown if not turn), question]))
            probe(template.chat(messages), conversation, turn)
            messages.append(("assistant", [answer]))
    return recordings


class TypicalScores:
    def __init__(self, path: Path) -> None:
        self._recordings = [Recording(*one) for one in json.loads(path.read_text())]

    def __call__(self, plan: Plan) -> np.ndarray:
        """For the plan's probe."""
        stage, first = plan.stage, plan.stages[0]
        assert stage
        positions = _open_positions([*plan.earlier_stretches, *stage.probe.stretches])
        num_open, question_length = (
            len(_open_positions(first.probe.stretches)),
            first.end - first.probe.question_start,
        )

        def distance(one: Recording) -> float:
            return abs(math.log(one.question_length / question_length)) + abs(
                math.log(len(one.scores) / num_open)
            )

        # Only a recorded conversation has follow-ups, and theirs must go with its first turn.
        is_long = num_open > 2500
        firsts = [one for one in self._recordings if not one.turn and one.conversation < CONVERSATIONS]
        firsts = [one for one in firsts if (one.conversation >= 0) == is_long]
        chosen = random.Random(first.key).choice(sorted(firsts, key=distance)[:_NEAREST])
        if turn := plan.stages.index(stage):
            conversation = chosen.conversation if is_long else first.key[0] % CONVERSATIONS
            conversation = CONVERSATIONS + first.key[0] % AGENTS if stage.kept else conversation
            later = [one for one in self._recordings if one.turn and one.conversation == conversation]
            chosen = later[(turn - 1) % len(later)]
        scores = np.zeros(stage.end, np.float32)
        scores[positions] = np.array(chosen.scores)[
            np.arange(len(positions)) * len(chosen.scores) // len(positions)
        ]
        return scores


def _open_positions(stretches: Sequence[Interval]) -> list[int]:
    return [one for part in difference(stretches, repair.heads(stretches)) for one in range(*part)]
