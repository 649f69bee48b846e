"""Corpora of prose. A document is a title and unrelated text, with one fact at a random sentence boundary."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from vllm_patches.bench.data import BenchError
from vllm_patches.bench.filler import Filler
from vllm_patches.bench.sets.entries import CODES, IN_ENGLISH, Entry, Wording, offices

_BY_PERSON = Wording(
    fact="The door code of the office in {city} is {code}.",
    question="What is the door code of {person}'s office?",
    # The model fills in the city, and then the code. Small models cannot take both steps at once.
    answer="The door code of {person}'s office in {{}} is {{}}",
)
_TOPICS = (
    IN_ENGLISH,
    Wording(
        fact="Visitors to {city} park in bay {code}.",
        question="In which bay do visitors to {city} park?",
        answer="Visitors to {city} park in bay {{}}",
    ),
    Wording(
        fact="The {city} library holds {code} books.",
        question="How many books does the {city} library hold?",
        answer="The {city} library holds {{}}",
    ),
    Wording(
        fact="The caretaker in {city} has extension {code}.",
        question="Which extension does the caretaker in {city} have?",
        answer="The caretaker in {city} has extension {{}}",
    ),
)


def notes(rng: random.Random, count: int, length: int, wording: Wording = IN_ENGLISH) -> list[Entry]:
    writer = _Writer(rng, wording.filler, length)
    return [
        one.entry(wording, writer.write(one.fill(wording.title), one.fill(wording.fact)))
        for one in offices(rng, count, wording)
    ]


def notes_on_topics(rng: random.Random, count: int, length: int) -> list[Entry]:
    """Each document has four facts, in four places, and is twice as long."""
    writer, entries = _Writer(rng, IN_ENGLISH.filler, 2 * length), []
    for office in offices(rng, count):
        facts = [
            (replace(office, code=str(code)), topic)
            for code, topic in zip(rng.sample(CODES, len(_TOPICS)), _TOPICS, strict=True)
        ]
        text = writer.write(office.fill(IN_ENGLISH.title), *(one.fill(topic.fact) for one, topic in facts))
        topics = tuple(one.entry(topic, text) for one, topic in facts)
        entries.append(topics[0]._replace(topics=topics))
    return entries


def people_and_offices(rng: random.Random, count: int, length: int) -> list[Entry]:
    """One document says where a person works, and another has that office's code."""
    writer = _Writer(rng, _BY_PERSON.filler, length)
    return [
        one.entry(
            _BY_PERSON,
            writer.write(one.fill(_BY_PERSON.title), one.fill(_BY_PERSON.fact)),
            writer.write(one.fill("Notes from {person}."), one.fill("{person}'s office is in {city}.")),
        )
        for one in offices(rng, count)
    ]


class _Writer:
    """Deals out paragraphs in a shuffled order, so documents share text only once all has been used."""

    def __init__(self, rng: random.Random, filler: Filler, length: int) -> None:
        if length > (longest := int(sum(map(filler.tokens, filler.paragraphs)))):
            raise BenchError(f"this set has text for documents of up to {longest} tokens, not {length}")
        self._rng, self._filler, self._length = rng, filler, length
        shuffled = rng.sample(filler.paragraphs, len(filler.paragraphs))
        self._sentences: Iterator[str] = itertools.cycle(itertools.chain.from_iterable(shuffled))

    def write(self, title: str, *facts: str) -> str:
        sentences: list[str] = []
        room = self._length - self._filler.tokens([title, *facts])
        for sentence in self._sentences:
            size = self._filler.tokens([sentence])
            if size / 2 > room:
                break
            sentences.append(sentence)
            room -= size
        for fact in facts:
            sentences.insert(self._rng.randint(0, len(sentences)), fact)
        return f"{title}\n{self._filler.space.join(sentences)}"
