"""Questions and their documents: built in, or from SQuAD JSON or JSON Lines."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_patches.bench import samples


class BenchError(Exception):
    """Something for the user to put right. It is shown without a traceback."""


@dataclass(frozen=True)
class Example:
    question: str
    documents: tuple[str, ...]
    answers: tuple[str, ...] = ()


def load(path: Path | None, documents: int, limit: int) -> list[Example]:
    """At most `limit` examples, the same in every run. SQuAD's get other paragraphs, up to `documents`."""
    if path is None:
        found = [
            Example(text, (samples.DOCUMENTS[key],), (answer,)) for key, text, answer in samples.QUESTIONS
        ]
        found = _with_others(found, documents)
    else:
        try:
            found = _parse(_read(path), documents)
        except BenchError as error:
            raise BenchError(f"{path}: {error}") from None
    return found if len(found) <= limit else random.Random(0).sample(found, limit)


def _read(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise BenchError(error.strerror) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BenchError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse(text: str, documents: int) -> list[Example]:
    # Not splitlines(): JSON strings may hold U+2028 and the like.
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if re.match(r'\s*(\[|\{\s*[\r\n]|\{\s*"(data|version)")', text):
            raise BenchError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        whole = None
    if isinstance(whole, dict) and "data" in whole and "question" not in whole:
        found = _with_others(list(_squad(whole)), documents)
    elif isinstance(whole, list):
        found = [_example(record, f"item {number}") for number, record in enumerate(whole, 1)]
    elif whole is not None:
        found = [_example(whole, f"line {lines[0][0]}")]
    else:
        found = [_example(_decode(line, number), f"line {number}") for number, line in lines]
    if not found:
        raise BenchError("it has no questions")
    return found


def _decode(line: str, number: int) -> Any:
    try:
        # Files that were joined end to end keep a byte-order mark each.
        return json.loads(line.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise BenchError(f"line {number} is not valid JSON: {error.msg}") from None


def _squad(whole: dict[str, Any]) -> Iterator[Example]:
    where = "data"
    try:
        for article_number, article in enumerate(whole["data"]):
            where = f"data[{article_number}]"
            for number, paragraph in enumerate(article["paragraphs"]):
                where = f"data[{article_number}].paragraphs[{number}]"
                for asked in paragraph["qas"]:
                    answers = [answer["text"] for answer in asked.get("answers", ())]
                    yield _example({**asked, "documents": [paragraph["context"]], "answers": answers}, where)
    except KeyError as error:
        raise BenchError(f"{where} lacks SQuAD's key {error}") from None
    except (TypeError, AttributeError):
        raise BenchError(f"{where} is not laid out as in SQuAD") from None


def _example(record: Any, where: str) -> Example:
    if not isinstance(record, dict):
        raise BenchError(f'{where} must be an object with "question" and "documents"')
    question, documents, answers = record.get("question"), record.get("documents"), record.get("answers")
    answers = [answers] if isinstance(answers, str) else [] if answers is None else answers
    if not _is_text(question):
        raise BenchError(f'{where}: "question" must be text')
    if not (isinstance(documents, list) and documents and all(map(_is_text, documents))):
        raise BenchError(f'{where}: "documents" must be a list of texts, none of them empty')
    if not (isinstance(answers, list) and all(isinstance(answer, str) for answer in answers)):
        raise BenchError(f'{where}: "answers" must be a list of texts')
    return Example(str(question).strip(), tuple(text.strip() for text in documents), tuple(answers))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not re.search(r"[\ud800-\udfff]", value)


def _with_others(examples: Sequence[Example], count: int) -> list[Example]:
    """As a retriever would give them: the right paragraph, somewhere among others."""
    rng = random.Random(0)
    pool = list(dict.fromkeys(example.documents[0] for example in examples))
    result = []
    for example in examples:
        others = [text for text in rng.sample(pool, min(count, len(pool))) if text not in example.documents]
        documents = [*example.documents, *others[: count - 1]]
        rng.shuffle(documents)
        result.append(Example(example.question, tuple(documents), example.answers))
    return result
