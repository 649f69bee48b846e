"""Markers in a request to `/v1/responses`.

vLLM turns its input into a chat. Messages of the user and the system go through whole, with their markers.
A tool's output becomes a new message, which loses a marker on the item itself. The model's own earlier
outputs lose all of theirs.
"""

from collections.abc import Iterator, Sequence

from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.prompt import chat, ignored

_TOOL_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def tool_output_parts(items: Sequence[object], messages: Sequence[object]) -> list[chat.Part]:
    """The parts of `messages` that come from the tool outputs among `items` that have a marker."""
    marker_by_call_id = {
        item.get("call_id"): chat.read_marker(item, f"input[{number}]")
        for number, item in enumerate(items)
        if isinstance(item, dict) and item.get("type") in _TOOL_OUTPUTS and chat.KEY in item
    }
    return [
        part
        for number, message in enumerate(messages)
        if isinstance(message, dict) and (call_id := message.get("tool_call_id"))
        if call_id in marker_by_call_id
        for part in chat.parts_of({**message, chat.KEY: marker_by_call_id[call_id]}, number)
    ]


def markable_messages(items: Sequence[object]) -> list[object]:
    """The items whose markers are honoured, in the form of chat messages."""
    return [
        {**item, "content": item.get("output")} if item.get("type") in _TOOL_OUTPUTS else item
        for item in items
        if isinstance(item, dict)
        and (item.get("type") in _TOOL_OUTPUTS or item.get("role") not in (None, "assistant"))
    ]


def ignored_in(items: Sequence[object]) -> Iterator[ignored.Ignored]:
    """Markers that are lost on the way to the chat. What is wrong in the chat itself is found there."""
    speller = ignored.Speller()
    for number, item in enumerate(items):
        if not isinstance(item, dict) or item.get("role") not in (None, "assistant"):
            continue
        where, content = f"input[{number}]", item.get("content")
        for holder in (item, *(content if isinstance(content, list) else ())):
            if not isinstance(holder, dict):
                continue
            yield from speller.in_keys(holder, where, [chat.KEY])
            if holder.get(chat.KEY) and item.get("type") not in _TOOL_OUTPUTS:
                detail = f"{chat.KEY} on {where} is ignored; the model's earlier outputs cannot be spans"
                yield ignored.Ignored(IgnoredMarker.NOT_TEXT, detail)
