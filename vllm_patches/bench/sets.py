"""Questions about documents that look alike, generated from a seed.

A document is a title and unrelated text, with one fact at a random sentence boundary. The documents of a set
differ in their subject and four-digit code, so an answer from the wrong document is plainly wrong.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_patches.bench.data import ANSWER_TOKENS, BenchError, Example, Turn
from vllm_patches.bench.filler import ENGLISH, GERMAN, Filler

DOCUMENTS, LENGTH = 6, 150
_CORPUS_SIZE = 10
# The same in English and German.
_CITIES = (
    *("Amsterdam", "Bangkok", "Berlin", "Boston", "Budapest", "Chicago", "Dallas", "Denver", "Dublin"),
    *("Hamburg", "Helsinki", "Houston", "Istanbul", "Lima", "London", "Madrid", "Manila", "Nairobi"),
    *("Oslo", "Paris", "Seoul", "Stockholm", "Sydney", "Toronto"),
)
_PEOPLE = (
    *("Alice", "Bruno", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jacob", "Karen"),
    *("Louis", "Maria", "Nathan", "Olivia", "Peter", "Rachel", "Simon", "Teresa", "Victor", "Wendy"),
)
# Above the years in the filler.
_CODES = range(3000, 10000)


@dataclass(frozen=True)
class _Wording:
    """`answer_start` is given to the model. It then needs at most `answer_tokens` to finish the code."""

    filler: Filler = ENGLISH
    system: str = "Answer the question from the documents."
    title: str = "Notes from the {city} office."
    fact: str = "The door code of the {city} office is {code}."
    question: str = "What is the door code of the {city} office?"
    answer_start: str = "The door code of the {city} office is "
    answer_tokens: int = 6


_WORDINGS = {
    "look-alike": _Wording(),
    "named-at-top": _Wording(fact="The door code of this office is {code}."),
    # The answer goes on with the city, from the person's document, and then the code, from the office's.
    # Small models can take those steps one after the other, where they could not take both at once.
    "two-documents": _Wording(
        fact="The door code of the office in {city} is {code}.",
        question="What is the door code of {person}'s office?",
        answer_start="The door code of {person}'s office in",
        answer_tokens=11,
    ),
    "two-turns": _Wording(),
    "look-alike-german": _Wording(
        filler=GERMAN,
        system="Beantworte die Frage anhand der Dokumente.",
        title="Notizen aus dem Büro in {city}.",
        fact="Der Türcode des Büros in {city} lautet {code}.",
        question="Wie lautet der Türcode des Büros in {city}?",
        answer_start="Der Türcode des Büros in {city} lautet ",
    ),
}
_PERSON_TITLE, _PERSON_FACT = "Notes from {person}.", "{person}'s office is in {city}."
NAMES = tuple(_WORDINGS)
# The sets whose answers are begun for the model. Elsewhere that would show a policy what to look for.
BEGUN = ("two-documents",)


@dataclass(frozen=True)
class _Office:
    city: str
    code: str
    person: str = ""

    def fill(self, template: str) -> str:
        return template.format(**dataclasses.asdict(self))


def generate(
    name: str,
    questions: int,
    seed: int = 0,
    documents: int = DOCUMENTS,
    length: int = LENGTH,
    begin_answers: bool = True,
) -> list[Example]:
    """Each question has `documents` documents of about `length` tokens, drawn from one small corpus.

    Asking for more questions leaves the first ones as they were. Without `begin_answers` the model writes its
    whole answer, which takes longer, and nothing but the question tells a policy what will be needed.
    """
    _check(name, documents, length)
    wording, rng = _WORDINGS[name], random.Random(seed)
    has_people = name == "two-documents"
    corpus_size = max(_CORPUS_SIZE, documents)
    offices = _offices(rng, (corpus_size + 1) // 2 if has_people else corpus_size, has_people)
    writer = _Writer(rng, wording.filler, length)
    about_office = {one: writer.write(one.fill(wording.title), one.fill(wording.fact)) for one in offices}
    about_person = {
        one: writer.write(one.fill(_PERSON_TITLE), one.fill(_PERSON_FACT)) for one in offices if has_people
    }
    num_people = documents // 2 if has_people else 0
    examples = []
    for _ in range(questions):
        asked, *others = shown = rng.sample(offices, documents - num_people)
        texts = [about_office[one] for one in shown] + [about_person[one] for one in shown[:num_people]]
        rng.shuffle(texts)
        examples.append(
            Example(
                asked.fill(wording.question),
                tuple(texts),
                answers=(asked.code,),
                wrong_answers=tuple(one.code for one in others),
                system=wording.system,
                history=(_answered_turn(wording, others[0]),) if name == "two-turns" else (),
                answer_start=asked.fill(wording.answer_start) if begin_answers else "",
                answer_tokens=wording.answer_tokens if begin_answers else ANSWER_TOKENS,
            )
        )
    return examples


def _check(name: str, documents: int, length: int) -> None:
    if name not in _WORDINGS:
        raise BenchError(f"there is no set {name!r}; the sets are {', '.join(NAMES)}")
    fewest = 2 if name in ("two-documents", "two-turns") else 1
    if not fewest <= documents <= len(_CITIES):
        raise BenchError(f"{name} takes {fewest} to {len(_CITIES)} documents in a prompt, not {documents}")
    filler = _WORDINGS[name].filler
    longest = int(sum(map(filler.tokens, filler.paragraphs)))
    if length > longest:
        raise BenchError(f"{name} has text for documents of up to {longest} tokens, not {length}")


def _offices(rng: random.Random, count: int, has_people: bool) -> list[_Office]:
    cities, codes = rng.sample(_CITIES, count), map(str, rng.sample(_CODES, count))
    people = rng.sample(_PEOPLE, count) if has_people else [""] * count
    return list(map(_Office, cities, codes, people))


def _answered_turn(wording: _Wording, office: _Office) -> Turn:
    return Turn(office.fill(wording.question), f"{office.fill(wording.answer_start)}{office.code}.")


class _Writer:
    """Deals out paragraphs in a shuffled order, so documents share text only once all has been used."""

    def __init__(self, rng: random.Random, filler: Filler, length: int) -> None:
        self._rng, self._filler, self._length = rng, filler, length
        shuffled = rng.sample(filler.paragraphs, len(filler.paragraphs))
        self._paragraphs: Iterator[Sequence[str]] = itertools.cycle(shuffled)

    def write(self, title: str, fact: str) -> str:
        sentences: list[str] = []
        room = self._length - self._filler.tokens([title, fact])
        for sentence in itertools.chain.from_iterable(self._paragraphs):
            size = self._filler.tokens([sentence])
            if size / 2 > room:
                break
            sentences.append(sentence)
            room -= size
        sentences.insert(self._rng.randint(0, len(sentences)), fact)
        return f"{title}\n{' '.join(sentences)}"
