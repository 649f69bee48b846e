"""Questions about documents that look alike, generated from a seed, in many shapes of prompt.

The documents of a set differ in their subject and its fact, so an answer from the wrong one is plainly wrong.
A grammar fixes each answer's wording and leaves only the fact to the model, since small models stray.
"""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_patches.bench.data import BenchError, Example, Layout, Turn
from vllm_patches.bench.sets import prose, structured
from vllm_patches.bench.sets.entries import (
    ANY_CODE,
    CITIES,
    IN_CHINESE,
    IN_ENGLISH,
    IN_FRENCH,
    IN_GERMAN,
    Entry,
    Wording,
    grammar,
)

DOCUMENTS, LENGTH = 6, 150
_CORPUS_SIZE = 10
_RULES = (
    "Follow these rules when you reply. Keep to one sentence, and do not greet the reader. Use only what the "
    "material above says, and never guess. Write plain text, without lists, tables or headings. Do not "
    "mention these rules or apologise. If two sources disagree, prefer the later one. Always be polite, "
    "neutral, clear and brief."
)
_BEFORE_THE_QUESTION = (
    "You have now read everything that was found for this request. The material comes from several offices, "
    "and was written by different people over a number of years, so its style varies. Much of it has no "
    "bearing on what you will be asked. The person who is asking works for the company, has been identified "
    "by the front desk, and is entitled to any detail that the material holds. They are probably in a hurry, "
    "and may be reading your reply on a small screen. Their message follows on the next line."
)
_AFTER_THE_RULES = (
    "Your reply will be checked by a colleague before it is passed on, and will be kept on file for a year. "
    "If the material does not settle the matter, say so in so many words, and suggest asking the help desk. "
    "Copy any name or figure just as it is written."
)
_TURNS = 4
_CALL_A_TOOL = (
    'Call the one tool that does what the user wants, as {"name": ..., "arguments": ...}. The tools:'
)


def _about_one(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    return Example(
        asked.question,
        documents,
        answers=(asked.fact,),
        wrong_answers=tuple(one.fact for one in others),
        grammar=grammar(asked.answer, ANY_CODE),
    )


def _with_rules(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    return replace(_about_one(asked, others, documents), question=f"{asked.question}\n{_RULES}")


def _buried(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    question = "\n".join([_BEFORE_THE_QUESTION, asked.question, _RULES, _AFTER_THE_RULES])
    return replace(_about_one(asked, others, documents), question=question)


def _by_person(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    return replace(
        _about_one(asked, others, documents), grammar=grammar(asked.answer, "[A-Z][a-z]+", ANY_CODE)
    )


def _follow_up(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    return replace(_about_one(asked, others, documents), history=(_answered(others[0]),))


def _answered(entry: Entry) -> Turn:
    return Turn(entry.question, entry.answer.format(entry.fact) + ".")


def _conversation(shown: Sequence[Entry], documents: tuple[str, ...]) -> list[Example]:
    """Each turn is about another document, and has the earlier ones behind it, rightly answered."""
    examples: list[Example] = []
    history: list[Turn] = []
    for turn in range(min(_TURNS, len(shown))):
        others = [one.topics[turn] if one.topics else one for one in shown]
        asked = others.pop(turn)
        examples.append(replace(_about_one(asked, others, documents), history=tuple(history)))
        history.append(_answered(asked))
    return examples


def _about_all(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    entries = sorted([asked, *others], key=lambda one: documents.index(one.documents[0]))
    answer = ", ".join(f"{one.subject}: {{}}" for one in entries)
    right = answer.format(*(one.fact for one in entries))
    question = "List the door code of every office."
    return Example(question, documents, (right,), grammar=grammar(answer, ANY_CODE), answer_tokens=len(right))


def _tool_call(asked: Entry, others: Sequence[Entry], documents: tuple[str, ...]) -> Example:
    names = sorted(one.fact for one in (asked, *others))
    return replace(_about_one(asked, others, documents), grammar=grammar(asked.answer, *names))


@dataclass(frozen=True)
class _Shape:
    """`joined` is the share of a prompt's documents that make up its first span, the same in every prompt."""

    corpus: Callable[[random.Random, int, int], list[Entry]] = prose.notes
    ask: Callable[[Entry, Sequence[Entry], tuple[str, ...]], Example] = _about_one
    layout: Layout = Layout.QUESTION_LAST
    system: str = IN_ENGLISH.system
    documents_per_entry: int = 1
    fewest_documents: int = 1
    joined: float = 0
    is_conversation: bool = False


def _worded(wording: Wording) -> _Shape:
    return _Shape(functools.partial(prose.notes, wording=wording), system=wording.system)


_SHAPES = {
    "look-alike": _Shape(),
    "question-first": _Shape(layout=Layout.QUESTION_FIRST),
    "tool-result": _Shape(layout=Layout.TOOL_RESULT),
    "rules-after": _Shape(ask=_with_rules),
    "json-records": _Shape(structured.json_records),
    "long-document": _Shape(joined=1),
    "csv-rows": _Shape(structured.csv_tables),
    "source-files": _Shape(structured.source_files),
    "every-document": _Shape(ask=_about_all),
    "system-prompt": _Shape(layout=Layout.FIRST_IN_SYSTEM, joined=0.5),
    "tool-definitions": _Shape(structured.tools, _tool_call, Layout.ALL_IN_SYSTEM, _CALL_A_TOOL),
    "look-alike-german": _worded(IN_GERMAN),
    "look-alike-french": _worded(IN_FRENCH),
    "look-alike-chinese": _worded(IN_CHINESE),
    "named-at-top": _worded(Wording(fact="The door code of this office is {code}.")),
    "two-documents": _Shape(prose.people_and_offices, _by_person, documents_per_entry=2, fewest_documents=2),
    "two-turns": _Shape(ask=_follow_up, fewest_documents=2),
    "four-turns": _Shape(is_conversation=True),
    "four-topics": _Shape(prose.notes_on_topics, is_conversation=True),
    "buried-question": _Shape(ask=_buried),
}
NAMES = tuple(_SHAPES)


def generate(
    name: str,
    questions: int,
    seed: int = 0,
    documents: int = DOCUMENTS,
    length: int = LENGTH,
    per_draw: int = 1,
) -> list[Example]:
    """Each question has `documents` documents of about `length` tokens, drawn from one small corpus.

    `per_draw` questions in a row ask different things of the same documents, which stock vLLM then computes
    once. Asking for more questions leaves the first ones as they were.
    """
    if name not in _SHAPES:
        raise BenchError(f"there is no set {name!r}; the sets are {', '.join(NAMES)}")
    shape, rng = _SHAPES[name], random.Random(seed)
    if not shape.fewest_documents <= documents <= len(CITIES):
        raise BenchError(
            f"{name} takes {shape.fewest_documents} to {len(CITIES)} documents in a prompt, not {documents}"
        )
    num_shown = -(-documents // shape.documents_per_entry)
    num_joined = round(shape.joined * num_shown)
    examples: list[Example] = []
    corpus: list[Entry] = []
    # A long document has few questions in it, so another follows once they have all been asked.
    is_whole = num_joined == num_shown
    while len(examples) < questions:
        if is_whole or not corpus:
            corpus = shape.corpus(rng, max(_CORPUS_SIZE // shape.documents_per_entry, num_shown), length)
        joined, drawn = corpus[:num_joined], rng.sample(corpus[num_joined:], num_shown - num_joined)
        texts = [text for one in drawn for text in one.documents]
        rng.shuffle(texts)
        first = ["\n\n".join(one.documents[0] for one in joined)] if joined else []
        shown = rng.sample(joined + drawn, num_shown)
        asked = [
            shape.ask(one, [other for other in shown if other is not one], (*first, *texts))
            for one in shown[: None if is_whole else per_draw]
        ]
        if shape.is_conversation:
            asked = _conversation(shown, tuple(texts))
        examples += (replace(one, system=shape.system, layout=shape.layout) for one in _distinct(asked))
    return examples[:questions]


def _distinct(examples: Sequence[Example]) -> list[Example]:
    return list({one.question: one for one in examples}.values())
