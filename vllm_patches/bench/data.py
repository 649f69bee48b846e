"""Questions and their documents: built in, or from SQuAD JSON or JSON Lines."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from vllm_patches import records
from vllm_patches.bench import samples
from vllm_patches.records import first_key, is_text, keys_found, required_key

ANSWER_TOKENS = 24

# Ours, then the names that retrieval data sets and RAGAS use. The first that a record has is read.
# "answer" is last, because beside a ground truth it holds what a model said.
_QUESTION_KEYS = ("question", "user_input", "query")
_ANSWER_KEYS = ("answers", "reference", "ground_truths", "ground_truth", "answer")


class BenchError(Exception):
    """Something for the user to put right. It is shown without a traceback."""


class Turn(NamedTuple):
    question: str
    answer: str


class Layout(Enum):
    """Where the documents stand."""

    QUESTION_LAST = auto()
    QUESTION_FIRST = auto()
    # The question, the assistant's call of a tool, and the documents as its result.
    TOOL_RESULT = auto()
    FIRST_IN_SYSTEM = auto()
    ALL_IN_SYSTEM = auto()


@dataclass(frozen=True)
class Example:
    """An answer is right if it contains one of `answers` and none of `wrong_answers`.

    `history` is the conversation before `question`; the documents are in its first turn. `grammar` is a
    regular expression that the answer is held to.
    """

    question: str
    documents: tuple[str, ...]
    answers: tuple[str, ...] = ()
    wrong_answers: tuple[str, ...] = ()
    system: str = ""
    history: tuple[Turn, ...] = ()
    layout: Layout = Layout.QUESTION_LAST
    grammar: str = ""
    answer_tokens: int = ANSWER_TOKENS


def load(path: Path | None, documents: int, limit: int, seed: int = 0) -> list[Example]:
    """At most `limit` examples, chosen by `seed`. SQuAD's get other paragraphs, up to `documents`."""
    if path is None:
        found = [
            Example(text, (samples.DOCUMENTS[key],), (answer,)) for key, text, answer in samples.QUESTIONS
        ]
        found = _with_others(found, documents, seed)
    else:
        try:
            found = _parse(records.read_text(path), documents, seed)
        except (BenchError, records.Unreadable) as error:
            raise BenchError(f"{path}: {error}") from None
        except RecursionError:
            raise BenchError(f"{path}: {records.TOO_DEEP}") from None
    return found if len(found) <= limit else random.Random(seed).sample(found, limit)


def _parse(text: str, documents: int, seed: int) -> list[Example]:
    parsed = records.parse(text)
    whole = parsed[0][1] if len(parsed) == 1 else None
    if isinstance(whole, dict) and "data" in whole and not first_key(whole, _QUESTION_KEYS):
        found = _with_others(list(_squad(whole)), documents, seed)
    else:
        found = [_example(record, where) for where, record in parsed]
    if not found:
        raise BenchError("it has no questions")
    return found


def _squad(whole: dict[str, Any]) -> Iterator[Example]:
    where, current = "data", whole
    try:
        for article_number, article in enumerate(whole["data"]):
            where, current = f"data[{article_number}]", article
            for number, paragraph in enumerate(article["paragraphs"]):
                where, current = f"data[{article_number}].paragraphs[{number}]", paragraph
                for asked in paragraph["qas"]:
                    if not is_text(paragraph["context"]):
                        raise BenchError(f'{where}: "context" must be text')
                    yield _example({**asked, "documents": [paragraph["context"]]}, where)
    except KeyError as error:
        raise BenchError(f"{where} lacks SQuAD's key {error}; {keys_found(current)}") from None
    except (TypeError, AttributeError):
        raise BenchError(f"{where} is not laid out as in SQuAD") from None


def _example(record: Any, where: str) -> Example:
    if not isinstance(record, dict):
        raise BenchError(f'{where} must be an object with "question" and "documents"')
    question_key = required_key(record, _QUESTION_KEYS, where)
    if not is_text(record[question_key]):
        raise BenchError(f'{where}: "{question_key}" must be text')
    documents = _documents(record, required_key(record, records.DOCUMENTS_KEYS, where), where)
    answer_key = first_key(record, _ANSWER_KEYS)
    answers = _answers(record[answer_key], f'{where}: "{answer_key}"') if answer_key else ()
    return Example(record[question_key].strip(), documents, answers)


def _documents(record: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    texts = []
    for document in record[key] if isinstance(record[key], list) else ():
        if isinstance(document, dict):
            document = document[required_key(document, records.TEXT_KEYS, f'{where}, in "{key}"')]
        texts.append(document)
    if not (texts and all(map(is_text, texts))):
        raise BenchError(f'{where}: "{key}" must be a list of texts or of objects with "text", none empty')
    return tuple(text.strip() for text in texts)


def _answers(given: Any, what: str) -> tuple[str, ...]:
    """One answer or a list of them, each a text, a number or (as in SQuAD) an object with "text"."""
    if isinstance(given, list):
        return tuple(answer for item in given for answer in _answers(item, what))
    if isinstance(given, dict) and "text" in given:
        return _answers(given["text"], what)
    # Tables export a missing answer as null, NaN or an empty text, and a whole number beside those as 1969.0.
    if given is None or (isinstance(given, float) and not math.isfinite(given)):
        return ()
    if isinstance(given, bool) or not isinstance(given, str | int | float):
        raise BenchError(f"{what} must be a text, a number, or a list of them")
    text = given.strip() if isinstance(given, str) else str(given).removesuffix(".0")
    return (text,) if text else ()


def _with_others(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """As a retriever would give them: the right paragraph, somewhere among others."""
    rng = random.Random(seed)
    pool = list(dict.fromkeys(example.documents[0] for example in examples))
    result = []
    for example in examples:
        others = [text for text in rng.sample(pool, min(count, len(pool))) if text not in example.documents]
        documents = [*example.documents, *others[: count - 1]]
        rng.shuffle(documents)
        result.append(Example(example.question, tuple(documents), example.answers))
    return result
