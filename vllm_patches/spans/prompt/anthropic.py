"""Markers in a request to `/v1/messages`.

vLLM turns such a request into a chat. It drops keys that it does not know, and joins the blocks of a system
prompt or a tool result into one string. So a fenced copy of the request is turned into a chat too, which
shows where in the chat's messages each marked block has gone.
"""

from collections.abc import Mapping, Sequence

from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.prompt import chat, ignored
from vllm_patches.spans.prompt.fences import Fences
from vllm_patches.spans.prompt.markers import MAX_SPANS

# A message, a tool result in it, and a tool result in that. vLLM leaves out the last with all that it holds,
# so it is read only to report its markers.
_DEEPEST_HOLDER = 3


class FencedRequest:
    """`body` is a request's JSON with its marked text fenced. A malformed marker raises ValueError.

    Text with `"cache_span": false` is followed only if the server `marks_automatically`. If there is too much
    of it to follow, `marks_automatically` becomes False, which exempts the whole request.
    """

    def __init__(self, body: Mapping[str, object], marks_automatically: bool) -> None:
        self._fences, self._speller = Fences(), ignored.Speller()
        self._num_marked = self._num_exempt = self._num_fenced = 0
        self.marks_automatically = marks_automatically
        self.ignored = [
            *ignored.in_keys(body, "the request"),
            *ignored.in_definitions(body.get("tools"), "tools"),
        ]
        self.body = dict(body)
        if "system" in body:
            self.body["system"] = self._content(body["system"], "system", None, 1)
        if isinstance(messages := body.get("messages"), list):
            self.body["messages"] = [
                self._holder(message, f"messages[{number}]", None, 1)
                for number, message in enumerate(messages)
            ]

    @property
    def has_parts(self) -> bool:
        return bool(self._num_marked or (self._num_exempt and self.marks_automatically))

    def locate(self, fenced_messages: Sequence[object], messages: Sequence[object]) -> list[chat.Part]:
        """The marked parts of `messages`. `fenced_messages` is the chat that vLLM has made of `body`."""
        parts = []
        for (number, index), fenced in chat.texts_of(fenced_messages).items():
            text, places = self._fences.remove(fenced)
            parts += [chat.Part(number, index, start, text[start:end], mark) for start, end, mark in places]
        parts = present_in(parts, messages)
        if len(parts) < self._num_fenced:
            detail = f"{chat.KEY} on a block is ignored, since vLLM leaves out or changes its text"
            self.ignored.append(ignored.Ignored(IgnoredMarker.NOT_TEXT, detail))
        return parts

    def _holder(self, holder: Mapping[str, object], where: str, inherited: bool | None, depth: int) -> object:
        """A message or a tool result. Its marker holds for the text in it that has none."""
        if depth > _DEEPEST_HOLDER:
            return holder
        self.ignored += self._speller.in_keys(holder, where, [chat.KEY])
        marker, num_before = chat.read_marker(holder, where, inherited), self._num_marked + self._num_exempt
        content = self._content(holder.get("content"), f"{where}.content", marker, depth)
        if holder.get(chat.KEY) and self._num_marked + self._num_exempt == num_before:
            detail = f"{chat.KEY} on {where} is ignored, since it has no text"
            self.ignored.append(ignored.Ignored(IgnoredMarker.NOT_TEXT, detail))
        return {**holder, "content": content}

    def _content(self, content: object, where: str, inherited: bool | None, depth: int) -> object:
        if isinstance(content, list):
            return [
                self._block(block, f"{where}[{index}]", inherited, depth)
                for index, block in enumerate(content)
            ]
        return self._text(content, inherited) if isinstance(content, str) else content

    def _block(self, block: object, where: str, inherited: bool | None, depth: int) -> object:
        # vLLM does not validate what lies inside the blocks of a tool result.
        if not isinstance(block, dict):
            return block
        if block.get("type") == "tool_result":
            return self._holder(block, where, inherited, depth + 1)
        self.ignored += self._speller.in_keys(block, where, [chat.KEY])
        marker, text = chat.read_marker_of_part(block, where, inherited), chat.text_of(block)
        return block if text is None else {**block, "text": self._text(text, marker)}

    def _text(self, text: str, marker: bool | None) -> str:
        if marker is None or not text.strip():
            return text
        if marker:
            self._num_marked += 1
            chat.check_num_marked(self._num_marked)
        else:
            self._num_exempt += 1
            self.marks_automatically &= self._num_exempt <= MAX_SPANS
            if not self.marks_automatically:
                return text
        self._num_fenced += 1
        return self._fences.around(text, marker)


def present_in(parts: Sequence[chat.Part], messages: Sequence[object]) -> list[chat.Part]:
    """Those of the parts whose text is where they say it is."""
    texts = chat.texts_of(messages)
    return [
        part for part in parts if texts.get((part.message, part.index), "").startswith(part.text, part.start)
    ]
