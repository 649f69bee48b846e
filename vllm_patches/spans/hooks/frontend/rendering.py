"""Wrappers of vLLM's renderer, which turns chats and text into the prompts that the engine takes.

They leave notes in a rendered prompt for `inputs` to read: where its marked chat parts are, how it was
truncated, and what it was before its images were expanded.
"""

import asyncio
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.hooks.frontend import checks
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.prompt import chat, entries, ignored, media, placement
from vllm_patches.spans.prompt.fences import Fences
from vllm_patches.spans.prompt.markers import Markers
from vllm_patches.spans.prompt.tokenizer import count_tokens_up_to
from vllm_patches.spans.prompt.truncation import Side, Truncation

FindParts = Callable[[Sequence[object]], Sequence[chat.Part]]

# Keys of a rendered prompt. They hold a `ChatMarkers` and a `Truncation`.
CHAT_MARKERS, TRUNCATION = "span_markers", "span_truncation"
# Of a prompt with images or videos: the token ids that the client sent, or None if it sent text.
SENT_TOKENS = "span_sent_tokens"

# Set while a request of another API is served. Given the chat that vLLM has made of that request, it returns
# the parts whose markers were dropped on the way.
carried_parts: ContextVar[FindParts] = ContextVar("carried_parts", default=lambda messages: ())
# False while such a request is served that is exempt from automatic marking as a whole.
marks_automatically: ContextVar[bool] = ContextVar("marks_automatically", default=True)


class ChatMarkers(NamedTuple):
    markers: Markers
    # False if every part was marked automatically, for its length.
    asked_for: bool


def render_chat(
    original: Original,
    self: Any,
    conversations: Any,
    chat_params: Any,
    tok_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    for name in ("tools", "documents"):
        report(ignored.in_definitions(chat_params.chat_template_kwargs.get(name), name))
    chats = [_Chat(self, messages, chat_params, tok_params) for messages in conversations]
    result = original(self, [one.messages for one in chats], chat_params, tok_params, *args, **kwargs)
    for one, prompt in zip(chats, result[1], strict=True):
        one.note_how_it_was_sent(prompt)
        if one.may_have_spans and (renderings := one.fenced_renderings(prompt)):
            texts = []
            with contextlib.suppress(Exception):
                for messages, params in renderings:
                    texts.append(self.render_messages(messages, params)[1].get("prompt"))
            one.place_parts(prompt, *texts)
    return result


async def render_chat_async(
    original: Original,
    self: Any,
    conversations: Any,
    chat_params: Any,
    tok_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    chats = [_Chat(self, messages, chat_params, tok_params) for messages in conversations]
    result = await original(self, [one.messages for one in chats], chat_params, tok_params, *args, **kwargs)
    for one, prompt in zip(chats, result[1], strict=True):
        one.note_how_it_was_sent(prompt)
        if one.may_have_spans and (renderings := await in_thread(self, one.fenced_renderings, prompt)):
            texts = []
            with contextlib.suppress(Exception):
                for messages, params in renderings:
                    texts.append((await self.render_messages_async(messages, params))[1].get("prompt"))
            await in_thread(self, one.place_parts, prompt, *texts)
    return result


def render_cmpl(
    original: Original, self: Any, prompts: Any, tok_params: Any = None, *args: Any, **kwargs: Any
) -> Any:
    as_sent, with_media = _copies_if_truncating(prompts, tok_params), _tokens_beside_media(prompts)
    result = original(self, prompts, tok_params, *args, **kwargs)
    for sent, prompt in zip(as_sent, result, strict=False):
        _note_truncation(prompt, completion_truncation(self, tok_params, sent, prompt))
    for index, tokens in with_media.items():
        result[index][SENT_TOKENS] = tokens
    return result


async def render_cmpl_async(
    original: Original, self: Any, prompts: Any, tok_params: Any = None, *args: Any, **kwargs: Any
) -> Any:
    as_sent, with_media = _copies_if_truncating(prompts, tok_params), _tokens_beside_media(prompts)
    result = await original(self, prompts, tok_params, *args, **kwargs)
    for sent, prompt in zip(as_sent, result, strict=False):
        _note_truncation(prompt, completion_truncation(self, tok_params, sent, prompt))
    for index, tokens in with_media.items():
        result[index][SENT_TOKENS] = tokens
    return result


async def in_thread(renderer: Any, function: Callable[..., Any], *args: Any) -> Any:
    """For work that tokenises, which on the event loop would hold up every other request."""
    return await asyncio.get_running_loop().run_in_executor(renderer._executor, function, *args)


def report(found: Iterable[ignored.Ignored]) -> None:
    """Counts each kind once, however many of a request's markers are of that kind."""
    details: dict[str, str] = {}
    for kind, detail in found:
        details.setdefault(kind.label, detail)
    for label, detail in details.items():
        checks.count_ignored_marker(label, detail)


def num_tokens(prompt: dict[str, Any]) -> int:
    decoder = prompt.get("decoder_prompt", prompt)
    embeds = decoder.get("prompt_embeds")
    return len(decoder["prompt_token_ids"] if embeds is None else embeds)


def with_content_as_list(message: Any) -> Any:
    """Over HTTP, a message's content can be an iterator, which could be read only once."""
    if isinstance(message, dict) and isinstance(message.get("content"), Iterator):
        return {**message, "content": list(message["content"])}
    return message


def completion_truncation(renderer: Any, tok_params: Any, sent: Any, prompt: Any) -> Truncation | None:
    def count_tokens_as_sent(side: Side) -> int | None:
        if isinstance(sent, dict) and "prompt_token_ids" in sent:
            return len(sent["prompt_token_ids"])
        return _count_tokens(renderer, tok_params, sent) if side == "left" else None

    return _truncation(renderer, tok_params, prompt, count_tokens_as_sent)


def _truncation(
    renderer: Any, tok_params: Any, prompt: Any, count_tokens_as_sent: Callable[[Side], int | None]
) -> Truncation | None:
    if tok_params is None or tok_params.truncate_prompt_tokens is None:
        return None
    # What vLLM would keep of an endless prompt: slice(-limit, None) or slice(0, limit).
    kept = tok_params._truncation_slice(renderer.tokenizer, sys.maxsize)
    if kept is None or num_tokens(prompt) < (limit := kept.stop if kept.stop is not None else -kept.start):
        return None
    side: Side = "left" if kept.stop is None else "right"
    if prompt["type"] != "token":
        # Indices in a truncated prompt with images or embeddings make it run exactly, wherever they lie.
        return Truncation(side, limit, lambda: None)
    return Truncation(side, limit, functools.cache(lambda: count_tokens_as_sent(side)))


def _count_tokens(renderer: Any, tok_params: Any, sent: Any) -> int:
    unlimited = dataclasses.replace(
        tok_params,
        max_total_tokens=None,
        truncate_prompt_tokens=None,
        pad_prompt_tokens=None,
        needs_detokenization=False,
    )
    return num_tokens(renderer.tokenize_prompt(dict(sent), unlimited))


def _copies_if_truncating(prompts: Any, tok_params: Any) -> list[Any]:
    """Some releases truncate the prompts that they are given in place."""
    if tok_params is None or tok_params.truncate_prompt_tokens is None:
        return []
    return [dict(prompt) if isinstance(prompt, dict) else prompt for prompt in prompts]


def _tokens_beside_media(prompts: Any) -> dict[int, list[int] | None]:
    return {
        index: prompt.get("prompt_token_ids")
        for index, prompt in enumerate(prompts)
        if isinstance(prompt, dict) and prompt.get("multi_modal_data")
    }


def _note_truncation(prompt: dict[str, Any], truncation: Truncation | None) -> None:
    if truncation:
        prompt[TRUNCATION] = truncation


class _Chat:
    """One conversation on its way through the renderer."""

    def __init__(self, renderer: Any, messages: Sequence[Any], chat_params: Any, tok_params: Any) -> None:
        self._renderer, self._chat_params, self._tok_params = renderer, chat_params, tok_params
        self._auto_min_tokens = settings.AUTO_MIN_TOKENS.read() if marks_automatically.get() else 0
        self._fences = Fences()
        self.messages = [with_content_as_list(message) for message in messages]
        self.parts = chat.candidates(self.messages, self._auto_min_tokens, carried_parts.get()(self.messages))
        # Entries are found only in a text, and by its tokens' offsets.
        has_offsets = getattr(renderer.tokenizer, "is_fast", False)
        arguments = chat_params.chat_template_kwargs
        self._entries = entries.Entries(arguments, self._auto_min_tokens * has_offsets, self._fences)
        self.may_have_spans = bool(self.parts or self._entries)
        report(ignored.in_messages(self.messages))

    def note_how_it_was_sent(self, prompt: dict[str, Any]) -> None:
        _note_truncation(prompt, _truncation(self._renderer, self._tok_params, prompt, self._count_as_sent))
        if prompt["type"] == "multimodal":
            prompt[SENT_TOKENS] = None

    def fenced_renderings(self, prompt: dict[str, Any]) -> list[tuple[list[object], Any]]:
        """The messages and parameters to render for `place_parts`. Empty if there is nothing to place."""
        tokenizer, minimum = self._renderer.get_tokenizer(), self._auto_min_tokens
        self.parts = [
            part
            for part in self.parts
            if part.marker or count_tokens_up_to(tokenizer, part.text, minimum) >= minimum
        ]
        if not self.parts and not self._entries:
            return []
        if prompt["type"] not in ("token", "multimodal"):
            self._note_markers(prompt, Markers(fallback=FallbackReason.PROMPT_EMBEDS))
            return []
        fenced = self._fences.around_parts(self.messages, self.parts)
        renderings = [(fenced, self._entries.with_documents_fenced(tokenizer))]
        if with_tools := self._entries.with_tools_fenced():
            renderings.append((self.messages, with_tools))
        return [
            (
                messages if prompt["type"] == "token" else list(map(media.text_only, messages)),
                dataclasses.replace(self._chat_params, chat_template_kwargs=arguments),
            )
            for messages, arguments in renderings
        ]

    def place_parts(
        self, prompt: dict[str, Any], fenced_text: str | None = None, with_tools_fenced: str | None = None
    ) -> None:
        """Takes the texts of `fenced_renderings`. Each is None if it failed or gave only tokens."""
        tokenizer, tokens = self._renderer.get_tokenizer(), list(prompt["prompt_token_ids"])
        side = prompt[TRUNCATION].side if TRUNCATION in prompt else None
        try:
            has_offsets = getattr(tokenizer, "is_fast", False)
            text, places = self._fences.remove(fenced_text or "")
            texts = [part.text for part in self.parts]
            if with_tools_fenced:
                places = entries.merged(places, self._entries.tool_places(tokenizer, with_tools_fenced, text))
            if fenced_text and has_offsets and prompt["type"] == "token":
                spans = placement.by_place(tokenizer, tokens, text, places, side, texts)
            elif fenced_text and has_offsets and not side:
                spans = placement.beside_media(tokenizer, tokens, text, places, texts)
            else:
                spans = placement.by_order(tokenizer, tokens, texts, side)
        except Exception as error:
            logger.warning("span_cache: marked parts could not be placed: %r", error)
            spans = []
        self._note_markers(prompt, Markers(spans, fallback=None if spans else FallbackReason.PART_NOT_FOUND))

    def _note_markers(self, prompt: dict[str, Any], markers: Markers) -> None:
        # Entries that are short, or that the template leaves out, are no failure.
        if markers.spans or self.parts:
            prompt[CHAT_MARKERS] = ChatMarkers(markers, any(part.marker for part in self.parts))

    def _count_as_sent(self, side: Side) -> int | None:
        if side == "right":
            return None
        rendered = self._renderer.render_messages(self.messages, self._chat_params)[1]
        return _count_tokens(self._renderer, self._tok_params, rendered)
