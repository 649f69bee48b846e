"""Finding the entries of a chat's `documents` and `tools` in the text that its template makes of them.

Fences are letters and digits, so they come through a template that escapes an entry as JSON. A document's
span is its longest string, which leaves out a rank or a score beside it. A tool's span is all of its
definition, in a layout that only the template knows. So the tools are rendered with fences around their
names, and with one more tool at the end. What precedes every name alike opens a definition, which lasts until
the next one opens:

    <tools> {"name": "a", ...} {"name": "b", ...} {"name": "b", ...} </tools>
            [-------- a ------][-------- b ------][ the extra one
"""

import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vllm_patches.spans.prompt import chat
from vllm_patches.spans.prompt.fences import Fences, Place
from vllm_patches.spans.prompt.tokenizer import Tokenizer, count_tokens_up_to

_SEPARATORS = string.whitespace + ","
# No template opens a tool's definition with more characters than this.
_LONGEST_OPENING = 256


class Entries:
    """Of one chat, whose template takes `arguments`. With `min_tokens` of 0, no entry is a span."""

    def __init__(self, arguments: Mapping[str, Any], min_tokens: int, fences: Fences) -> None:
        self._arguments, self._min_tokens, self._fences = arguments, min_tokens, fences
        self._documents, self._tools = (
            list(entries) if min_tokens and isinstance(entries, list | tuple) else []
            for entries in (arguments.get("documents"), arguments.get("tools"))
        )
        if not all(isinstance(_function_of(tool).get("name"), str) for tool in self._tools):
            self._tools = []

    def __bool__(self) -> bool:
        return bool(self._documents or self._tools)

    def with_documents_fenced(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The template's arguments."""
        documents = [self._fenced_document(document, tokenizer) for document in self._documents]
        return {**self._arguments, "documents": documents} if documents else dict(self._arguments)

    def with_tools_fenced(self) -> dict[str, Any] | None:
        """The template's arguments for the rendering that `tool_places` reads. None if there are no tools."""
        tools = [self._fenced_tool(tool) for tool in (*self._tools, *self._tools[-1:])]
        return {**self._arguments, "tools": tools} if tools else None

    def tool_places(self, tokenizer: Tokenizer, fenced: str, text: str) -> Iterator[Place]:
        """Where the long tools are in `text`, which is the prompt as it is."""
        extended, names = self._fences.remove(fenced)
        # A template may list the names again later on.
        starts = [name.start for name in names[: len(self._tools) + 1]]
        if not names or len(names) % (len(self._tools) + 1):
            return
        before = [extended[max(start - _LONGEST_OPENING, 0) : start][::-1] for start in starts]
        columns = zip(*before, strict=False)
        opening, position = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))), 0
        for tool, (start, end) in zip(self._tools, itertools.pairwise(starts), strict=True):
            definition = extended[start - opening : end - opening].strip(_SEPARATORS)
            if (found := text.find(definition, position)) >= 0:
                position = found + len(definition)
                is_exempt = False in (tool.get(chat.KEY), _function_of(tool).get(chat.KEY))
                if not is_exempt and self._is_long(tokenizer, definition):
                    yield Place(found, position)

    def _fenced_document(self, document: object, tokenizer: Tokenizer) -> object:
        if isinstance(document, str):
            return self._fences.around(document) if self._is_long(tokenizer, document) else document
        if not isinstance(document, dict) or document.get(chat.KEY) is False:
            return document
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = max(texts, key=lambda key: len(texts[key]), default=None)
        return document if key is None else {**document, key: self._fenced_document(texts[key], tokenizer)}

    def _fenced_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = _function_of(tool)
        fenced = {**function, "name": self._fences.around(function["name"])}
        return fenced if function is tool else {**tool, "function": fenced}

    def _is_long(self, tokenizer: Tokenizer, text: str) -> bool:
        return count_tokens_up_to(tokenizer, text, self._min_tokens) >= self._min_tokens


def merged(places: Sequence[Place], tools: Iterable[Place]) -> list[Place]:
    """In order. A tool's definition that a marked part quotes stays within that part."""
    result: list[Place] = []
    for place in sorted([*places, *tools], key=lambda place: (place.start, -place.end)):
        if not result or result[-1].end <= place.start:
            result.append(place)
    return result


def _function_of(tool: object) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else {}
