"""Wrappers of the server's APIs: chat, completions, Responses and Anthropic's Messages.

They refuse malformed markers early, because a streaming response has sent its 200 by the time that
`process_inputs` runs. They also carry markers past the code that turns other APIs' requests into chats.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic

from vllm_patches.spans import settings
from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.hooks.frontend import inputs, rendering
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.prompt import anthropic, chat, ignored, responses


async def render_completion(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    result = await original(self, request, *args, **kwargs)
    if isinstance(result, list):
        await _check(self.renderer, request, result)
    return result


async def render_chat(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    request.messages = [rendering.with_content_as_list(message) for message in request.messages]
    result = await original(self, request, *args, **kwargs)
    if isinstance(result, tuple):
        await _check(self.renderer, request, result[1], request.messages)
    return result


async def render_responses(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    items = [] if isinstance(request.input, str) else _plain(request.input)
    with _carrying(functools.partial(responses.tool_output_parts, items)):
        result = await original(self, request, *args, **kwargs)
    if (prompt := getattr(result, "engine_input", None)) is not None:
        rendering.report(responses.ignored_in(items))
        await _check(self.renderer, request, [prompt], responses.markable_messages(items))
    return result


async def create_messages(
    original: Original, self: Any, request: Any, raw_request: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Parsing has dropped the markers from `request`, so they are read from the HTTP request's body."""
    if raw_request is None:
        return await original(self, request, raw_request, *args, **kwargs)
    to_chat = functools.partial(
        self.to_chat_completion_request, merge_inline_system=self._merge_inline_system
    )
    with carrying_markers(await raw_request.json(), request, to_chat):
        return await original(self, request, raw_request, *args, **kwargs)


def carrying_markers(body: Any, request: Any, to_chat: Original) -> contextlib.AbstractContextManager[None]:
    """Render the chat that `to_chat` makes of an Anthropic request within this."""
    fenced = anthropic.FencedRequest(body, bool(settings.AUTO_MIN_TOKENS.read()))
    parts = []
    if fenced.has_parts:
        fenced_messages, messages = (
            [rendering.with_content_as_list(message) for message in to_chat(one).messages]
            for one in (request.model_validate(fenced.body), request)
        )
        parts = fenced.locate(fenced_messages, messages)
    rendering.report(fenced.ignored)
    # vLLM may render chats of its own first, to probe the template. The parts are not present in those.
    return _carrying(functools.partial(anthropic.present_in, parts), fenced.marks_automatically)


@contextlib.contextmanager
def _carrying(find_parts: rendering.FindParts, marks_automatically: bool = True) -> Iterator[None]:
    parts_token = rendering.carried_parts.set(find_parts)
    marking_token = rendering.marks_automatically.set(marks_automatically)
    try:
        yield
    finally:
        rendering.marks_automatically.reset(marking_token)
        rendering.carried_parts.reset(parts_token)


async def _check(
    renderer: Any, request: Any, prompts: Sequence[Any], messages: Sequence[object] = ()
) -> None:
    """Raises for malformed markers, and reports those that will have no effect."""
    found = list(ignored.in_keys(request.model_extra or (), "the request"))
    for name in ("tools", "documents"):
        found += ignored.in_definitions(_plain(getattr(request, name, None)), name)
    extra_args = getattr(request, "vllm_xargs", None) or {}
    for prompt in prompts:
        if extra_args and rendering.TRUNCATION in prompt:
            markers = await rendering.in_thread(renderer, inputs.markers_of, prompt, extra_args)
        else:
            markers = inputs.markers_of(prompt, extra_args)
        if markers and markers.spans and getattr(request, "use_beam_search", False):
            found.append(ignored.Ignored(IgnoredMarker.BEAM_SEARCH, "beam search ignores spans"))
        # The renderer's wrapper leaves a note in every prompt whose marked parts it has seen.
        if rendering.CHAT_MARKERS not in prompt and chat.candidates(
            messages, 0, rendering.carried_parts.get()(messages)
        ):
            detail = f"{chat.KEY} is ignored, since no chat template made this prompt; use span_starts"
            found.append(ignored.Ignored(IgnoredMarker.NO_CHAT_TEMPLATE, detail))
    rendering.report(found)


def _plain(value: Any) -> Any:
    """Parsed objects as dictionaries, with the unknown keys that `model_dump` leaves out of some."""
    if isinstance(value, pydantic.BaseModel):
        return {key: _plain(field) for key, field in value}
    if isinstance(value, list):
        # Not into lists of lists, which a client can nest deeper than Python recurses.
        return [item if isinstance(item, list) else _plain(item) for item in value]
    return value
