"""What a generated corpus is made of, and the wording of its questions."""

import dataclasses
import random
import re
from dataclasses import dataclass
from typing import NamedTuple

from vllm_patches.bench.filler import CHINESE, ENGLISH, FRENCH, GERMAN, Filler

CITIES = (
    *("Amsterdam", "Bangkok", "Berlin", "Boston", "Budapest", "Chicago", "Dallas", "Denver", "Dublin"),
    *("Hamburg", "Helsinki", "Houston", "Istanbul", "Lima", "London", "Madrid", "Manila", "Nairobi"),
    *("Oslo", "Paris", "Seoul", "Stockholm", "Sydney", "Toronto"),
)
_CHINESE_CITIES = (
    *("北京", "上海", "广州", "深圳", "成都", "杭州", "武汉", "南京", "西安", "重庆", "天津", "苏州"),
    *("长沙", "青岛", "厦门", "昆明", "大连", "济南", "郑州", "福州", "合肥", "沈阳", "兰州", "桂林"),
)
PEOPLE = (
    *("Alice", "Bruno", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jacob", "Karen"),
    *("Louis", "Maria", "Nathan", "Olivia", "Peter", "Rachel", "Simon", "Teresa", "Victor", "Wendy", "Yusuf"),
    *("Zoe", "Quentin"),
)
# Above the years in the filler.
CODES = range(3000, 10000)
ANY_CODE = "[0-9]{4}"


class Entry(NamedTuple):
    """A question, the `documents` that answer it with `fact`, and the wording of the answer.

    `answer` has "{}" where the fact goes. `subject` is what the question names. `topics` are the questions
    for a conversation's turns, if the documents answer several.
    """

    documents: tuple[str, ...]
    subject: str
    question: str
    answer: str
    fact: str
    topics: tuple["Entry", ...] = ()


@dataclass(frozen=True)
class Wording:
    filler: Filler = ENGLISH
    cities: tuple[str, ...] = CITIES
    system: str = "Answer the question from the documents."
    title: str = "Notes from the {city} office."
    fact: str = "The door code of the {city} office is {code}."
    question: str = "What is the door code of the {city} office?"
    answer: str = "The door code of the {city} office is {{}}"


IN_ENGLISH = Wording()
IN_GERMAN = Wording(
    filler=GERMAN,
    system="Beantworte die Frage anhand der Dokumente.",
    title="Notizen aus dem Büro in {city}.",
    fact="Der Türcode des Büros in {city} lautet {code}.",
    question="Wie lautet der Türcode des Büros in {city}?",
    answer="Der Türcode des Büros in {city} lautet {{}}",
)
IN_FRENCH = Wording(
    filler=FRENCH,
    system="Réponds à la question d'après les documents.",
    title="Notes du bureau de {city}.",
    fact="Le code de la porte du bureau de {city} est {code}.",
    question="Quel est le code de la porte du bureau de {city} ?",
    answer="Le code de la porte du bureau de {city} est {{}}",
)
IN_CHINESE = Wording(
    filler=CHINESE,
    cities=_CHINESE_CITIES,
    system="请根据文档回答问题。",
    title="{city}办公室的记录。",
    fact="{city}办公室的门禁密码是{code}。",
    question="{city}办公室的门禁密码是多少？",
    answer="{city}办公室的门禁密码是{{}}",
)


@dataclass(frozen=True)
class Office:
    city: str
    code: str
    person: str

    def fill(self, template: str) -> str:
        return template.format(**dataclasses.asdict(self))

    def entry(self, wording: Wording, *documents: str) -> Entry:
        return Entry(documents, self.city, self.fill(wording.question), self.fill(wording.answer), self.code)


def offices(rng: random.Random, count: int, wording: Wording = IN_ENGLISH) -> list[Office]:
    codes = map(str, rng.sample(CODES, count))
    return list(map(Office, rng.sample(wording.cities, count), codes, rng.sample(PEOPLE, count)))


def grammar(answer: str, *choices: str) -> str:
    """A regular expression for `answer`, with one of `choices` in the place of each "{}"."""
    # Not re.escape, whose "\\ " some grammar engines refuse.
    pieces = (re.sub(r"[][.?*+(){}|^$\\]", r"\\\g<0>", piece) for piece in answer.split("{}"))
    return f"({'|'.join(choices)})".join(pieces)
