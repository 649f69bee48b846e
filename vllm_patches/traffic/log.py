"""The requests in a log of JSON Lines, bare or in OpenAI's batch format."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm_patches import records
from vllm_patches.records import Unreadable

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
MAX_LINE_SIZE = 16 << 20
_MOST_NAMED, _MOST_CAUSES = 5, 20
_ANTHROPIC_KEYS = {"system", "stop_sequences", "anthropic_version", "thinking"}
_ANTHROPIC_BLOCKS = {"tool_use", "tool_result", "thinking", "redacted_thinking"}


class Line(NamedTuple):
    number: int
    path: str
    body: dict[str, Any]


class Unusable(Exception):
    """Why a line is left out. It completes "the line ..."."""


@dataclass
class Skipped:
    """By cause: how many lines, and the first few."""

    counts: dict[str, int] = field(default_factory=dict)
    lines: dict[str, list[int]] = field(default_factory=dict)

    def add(self, number: int, cause: str) -> None:
        if cause not in self.counts and len(self.counts) >= _MOST_CAUSES:
            cause = "has another fault"
        self.counts[cause] = self.counts.get(cause, 0) + 1
        if len(named := self.lines.setdefault(cause, [])) < _MOST_NAMED:
            named.append(number)

    def as_json(self) -> list[dict[str, object]]:
        return [
            {"cause": cause, "count": count, "lines": self.lines[cause]}
            for cause, count in self.counts.items()
        ]

    def __iter__(self) -> Iterator[str]:
        for cause, count in self.counts.items():
            named, more = self.lines[cause], count - len(self.lines[cause])
            which = ", ".join(map(str, named)) + f" and {more} more" * bool(more)
            yield records.escaped(f"Left out, since it {cause}: line {which}")


def read(path: Path, skipped: Skipped) -> Iterator[Line]:
    """Raises `Unreadable` if the file cannot be read, or has no request."""
    number, is_empty = 0, True
    with contextlib.closing(records.read_lines(path, MAX_LINE_SIZE)) as lines:
        for text in lines:
            number += 1
            if len(text) == MAX_LINE_SIZE and not text.endswith("\n"):
                next((piece for piece in lines if piece.endswith("\n")), "")
                skipped.add(number, f"is over {MAX_LINE_SIZE >> 20} MiB")
            elif text.strip():
                try:
                    yield Line(number, *_request_in(records.parse_line(text, number)))
                    is_empty = False
                except (Unreadable, Unusable) as error:
                    skipped.add(number, "is not valid JSON" if isinstance(error, Unreadable) else str(error))
    if is_empty:
        raise Unreadable(". ".join(["it has no request; give one JSON body on each line", *skipped]))


def parts_of(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Its messages and their parts, at any depth."""
    left = [body.get(key) for key in ("messages", "input", "system")]
    while left:
        if isinstance(one := left.pop(), list):
            left += one
        elif isinstance(one, dict):
            yield one
            left += (one.get("content"), one.get("output"))


def has_markers(body: dict[str, Any]) -> bool:
    keys = body.get("vllm_xargs")
    return (isinstance(keys, dict) and "span_starts" in keys) or any(
        one.get("cache_span") for one in parts_of(body)
    )


def _request_in(record: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(record, dict):
        raise Unusable("is not a JSON object")
    body = record["body"] if isinstance(record.get("body"), dict) else record
    if isinstance(url := record.get("url"), str):
        if not (path := next((one for one in PATHS if url.partition("?")[0].endswith(one[3:])), "")):
            raise Unusable("is for a route that generates no text")
        return path, body
    if "messages" in body:
        return MESSAGES if _is_anthropic(body) else CHAT, body
    if "input" in body or "prompt" in body:
        return RESPONSES if "input" in body else COMPLETIONS, body
    raise Unusable('has no "messages", "prompt" or "input", by itself or under "body"')


def _is_anthropic(body: dict[str, Any]) -> bool:
    """A request with nothing of its own gives the same prompt as a chat."""
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    return not _ANTHROPIC_KEYS.isdisjoint(body) or any(
        isinstance(one, dict) and ("input_schema" in one or str(one.get("type")) in _ANTHROPIC_BLOCKS)
        for one in itertools.chain(tools, parts_of(body))
    )
