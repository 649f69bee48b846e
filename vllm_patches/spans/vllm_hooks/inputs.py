"""The front end: spans from chat parts, and refusing bad markers before they reach the engine."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.prompt import chat, markers
from vllm_patches.spans.prompt.markers import Markers
from vllm_patches.spans.vllm_hooks import front_end

Original = Callable[..., Any]

# On a rendered prompt: the markers of its chat parts, and whether the client asked for any.
_FROM_CHAT = "span_markers"


def process_inputs(
    original: Original, self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    front_end.check_wrappers(self)
    request = original(self, request_id, prompt, *args, **kwargs)
    if (params := request.sampling_params) is None:
        return request
    given = params.extra_args or {}
    found = _markers(given, prompt, request.prompt_token_ids, request.prompt_embeds)
    if found is not None:
        params.extra_args = {key: value for key, value in given.items() if key not in markers.KEYS}
        params.extra_args.update(markers.write(found))
        if found.spans or found.fallback:
            front_end.track(self, request)
    return request


async def render_request(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """A streaming response has sent its 200 before `process_inputs` runs, so the server checks here first."""
    result = await original(self, request, *args, **kwargs)
    prompts = result[1] if isinstance(result, tuple) else result
    if isinstance(prompts, list) and (given := getattr(request, "vllm_xargs", None)):
        for prompt in (one.get("decoder_prompt", one) for one in prompts):
            _markers(given, prompt, prompt.get("prompt_token_ids"), prompt.get("prompt_embeds"))
    return result


def _markers(given: Mapping[str, Any], prompt: Any, tokens: Any, embeds: Any) -> Markers | None:
    from_chat = prompt.get(_FROM_CHAT) if isinstance(prompt, dict) else None
    if not from_chat and markers.KEYS.isdisjoint(given):
        return None
    length = len(tokens if embeds is None else embeds)
    public = (markers.STARTS, markers.CROSS_STARTS, markers.GAP_LENGTH)
    try:
        found = markers.read({key: given.get(key) for key in public}, length)
    except ValueError as error:
        raise _refusal()(str(error)) from None
    keys, asked_for = from_chat or ({}, False)
    if found.spans and asked_for:
        raise _refusal()(f"give {markers.STARTS} or {chat.KEY}, not both")
    return (
        found if found.spans else dataclasses.replace(markers.read(keys, length), gap_length=found.gap_length)
    )


@functools.cache
def _refusal() -> type[ValueError]:
    """vLLM's asynchronous engine reports any other ValueError as a fault of its own."""
    from vllm.exceptions import VLLMValidationError

    return type("SpanMarkerError", (VLLMValidationError, ValueError), {})


def render_chat(
    original: Original, self: Any, conversations: Any, chat_params: Any, *args: Any, **kwargs: Any
) -> Any:
    chats = [_Chat(self, messages) for messages in conversations]
    result = original(self, [one.messages for one in chats], chat_params, *args, **kwargs)
    for one, prompt in zip(chats, result[1], strict=True):
        if one.parts and (fences := one.fence(prompt)):
            try:
                fenced = self.render_messages(fences.messages, chat_params)[1]
            except Exception:
                fenced = {}
            one.place(prompt, fences, fenced.get("prompt"))
    return result


async def render_chat_async(
    original: Original, self: Any, conversations: Any, chat_params: Any, *args: Any, **kwargs: Any
) -> Any:
    chats = [_Chat(self, messages) for messages in conversations]
    result = await original(self, [one.messages for one in chats], chat_params, *args, **kwargs)
    # Tokenising would hold up every other request on the event loop.
    in_thread = asyncio.get_running_loop().run_in_executor
    for one, prompt in zip(chats, result[1], strict=True):
        if one.parts and (fences := await in_thread(self._executor, one.fence, prompt)):
            try:
                fenced = (await self.render_messages_async(fences.messages, chat_params))[1]
            except Exception:
                fenced = {}
            await in_thread(self._executor, one.place, prompt, fences, fenced.get("prompt"))
    return result


class _Chat:
    def __init__(self, renderer: Any, messages: Sequence[Any]) -> None:
        self._renderer = renderer
        self._minimum = settings.AUTO_MIN_TOKENS.read()
        self.messages = [_readable_twice(message) for message in messages]
        self.parts = chat.candidates(self.messages, self._minimum)

    def fence(self, prompt: dict[str, Any]) -> chat.Fences | None:
        """None if there is nothing to place."""
        encode = self._renderer.get_tokenizer().encode
        self.parts = [
            part
            for part in self.parts
            if part.asked_for or len(encode(part.text, add_special_tokens=False)) >= self._minimum
        ]
        if self.parts and prompt["type"] != "token":
            # A second rendering would fetch the images again, for a request that runs exactly anyway.
            self._mark(prompt, Markers(fallback="multimodal"))
            return None
        return chat.Fences(self.messages, self.parts) if self.parts else None

    def place(self, prompt: dict[str, Any], fences: chat.Fences, rendered: str | None) -> None:
        tokenizer, tokens = self._renderer.get_tokenizer(), list(prompt["prompt_token_ids"])
        try:
            if rendered and getattr(tokenizer, "is_fast", False):
                spans = chat.by_place(tokenizer, tokens, *fences.remove(rendered))
            else:
                spans = chat.by_order(tokenizer, tokens, [part.text for part in self.parts])
        except Exception as error:
            logger.warning("span_cache: marked parts could not be placed: %r", error)
            spans = []
        self._mark(prompt, Markers(spans, fallback="" if spans else "part_not_found"))

    def _mark(self, prompt: dict[str, Any], found: Markers) -> None:
        prompt[_FROM_CHAT] = (markers.write(found), any(part.asked_for for part in self.parts))


def _readable_twice(message: Any) -> Any:
    """Over HTTP, content can be an iterator that validates its parts as they are read."""
    if isinstance(message, dict) and isinstance(message.get("content"), Iterator):
        return {**message, "content": list(message["content"])}
    return message
