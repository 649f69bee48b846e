"""Reading users' text, JSON and JSON Lines files, for `bench` and `spans add`."""

import contextlib
import io
import json
import re
import unicodedata
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

# Ours, then the names that retrieval data sets, RAGAS and LangChain use. The first that a record has is read.
DOCUMENTS_KEYS = ("documents", "contexts", "ctxs", "retrieved_contexts", "reference_contexts")
TEXT_KEYS = ("text", "page_content")
TOO_DEEP = "its JSON is nested too deeply"


class Unreadable(Exception):
    """Says where in the file the trouble is. The caller adds the file's name."""


def read_text(path: Path) -> str:
    with contextlib.closing(read_lines(path)) as lines:
        return "".join(lines)


def read_lines(path: Path, longest: int = -1) -> Generator[str, None, None]:
    """Each line ends in "\\n", but for the last. One of more than `longest` characters comes in pieces."""
    number = 1
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as opened:
            while line := opened.readline(longest):
                number += line.endswith("\n")
                yield line
    except OSError as error:
        raise Unreadable(error.strerror) from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            # The file is decoded in chunks, and this one begins in the line that was being read.
            number += error.object[: error.start].count(b"\n")
        raise Unreadable(f"line {number} is not UTF-8; save the file as UTF-8") from None


def parse(text: str) -> list[tuple[str, Any]]:
    """The records of JSON Lines or of a JSON list, or else the one JSON value. Each comes after its place."""
    # Not splitlines(): JSON strings may hold U+2028 and the like.
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        has_whole_first_line = error.msg == "Extra data" and lines[0][1].rstrip().endswith("}")
        if not has_whole_first_line and re.match(r'\s*(\[|\{\s*[\r\n]|\{\s*"(data|version)")', text):
            raise _invalid(error, error.lineno) from None
        return [(f"line {number}", parse_line(line, number)) for number, line in lines]
    except (RecursionError, ValueError) as error:
        raise Unreadable(_beyond_python(error)) from None
    if isinstance(whole, list):
        return [(f"item {number}", record) for number, record in enumerate(whole, 1)]
    return [(f"line {lines[0][0]}", whole)]


def parse_line(line: str, number: int) -> Any:
    try:
        # Files that were joined end to end keep a byte-order mark each.
        return json.loads(line.lstrip("\ufeff").removesuffix("\n"))
    except json.JSONDecodeError as error:
        raise _invalid(error, number) from None
    except (RecursionError, ValueError) as error:
        raise Unreadable(f"line {number}: {_beyond_python(error)}") from None


def _beyond_python(error: RecursionError | ValueError) -> str:
    """Why Python cannot parse some JSON that is valid."""
    return TOO_DEEP if isinstance(error, RecursionError) else "it has a number with too many digits"


def _invalid(error: json.JSONDecodeError, line: int) -> Unreadable:
    # Some of Python's messages end in "at".
    return Unreadable(
        f"line {line} is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    )


def first_key(record: dict[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if record.get(key) is not None), None)


def required_key(record: dict[str, Any], keys: Sequence[str], where: str) -> str:
    if key := first_key(record, keys):
        return key
    usual, *others = map(json.dumps, keys)
    raise Unreadable(f"{where}: {usual} (or {', '.join(others)}) is missing or null; {keys_found(record)}")


def keys_found(record: dict[str, Any]) -> str:
    return f"the keys found are {', '.join(map(json.dumps, record))}" if record else "it has no keys"


def escaped(text: str) -> str:
    """A file's name may hold a line break, a terminal's escape sequence, or bytes that are not UTF-8."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and is_unicode(value)


def is_unicode(text: str) -> bool:
    """False for half of a surrogate pair, which is also how Python keeps an argument's undecodable bytes."""
    return text.isascii() or not re.search(r"[\ud800-\udfff]", text)
