"""The last stop before the engine: a request's markers are checked, and put into its `extra_args`."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from vllm_patches.core.registry import registry
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks.frontend import checks, rendering
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.prompt import chat, ignored, markers, media, truncation
from vllm_patches.spans.prompt.markers import Markers


def process_inputs(
    original: Original, self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    checks.check_wrappers(self)
    is_rendered = isinstance(prompt, dict) and "type" in prompt
    as_sent = dict(prompt) if isinstance(prompt, dict) and not is_rendered else prompt
    request = original(self, request_id, prompt, *args, **kwargs)
    if (params := request.sampling_params) is None:
        return request
    given = params.extra_args or {}
    rendering.report(ignored.in_keys(given, "vllm_xargs or extra_args", markers.KEYS))
    if not is_rendered:
        if markers.KEYS.isdisjoint(given):
            return request
        arguments = inspect.signature(original).bind(self, request_id, prompt, *args, **kwargs).arguments
        prompt = _as_rendered(self, as_sent, arguments.get("tokenization_kwargs"), request)
    if (found := markers_of(prompt, given)) is not None:
        params.extra_args = {key: value for key, value in given.items() if key not in markers.KEYS}
        params.extra_args.update(markers.write(found))
        if markers.is_turned_off(given):
            # Otherwise a feature in the engine might give it spans.
            params.extra_args[markers.SWITCH] = False
        if found.spans or found.fallback:
            checks.track(self, request)
    return request


def markers_of(prompt: dict[str, Any], extra_args: Mapping[str, object]) -> Markers | None:
    """The markers of a rendered prompt, or None if it has none. Malformed ones are the client's error."""
    if rendering.CHAT_MARKERS not in prompt and markers.KEYS.isdisjoint(extra_args):
        return None
    try:
        return _combine(prompt, {key: extra_args.get(key) for key in markers.PUBLIC_KEYS})
    except ValueError as error:
        raise _client_error()(str(error)) from None


def _combine(prompt: dict[str, Any], keys: Mapping[str, object]) -> Markers:
    if markers.is_turned_off(keys):
        return Markers()
    if keys[markers.STARTS] and registry.why_without(PATCH_NAME, "completions"):
        # Nothing has noted whether truncation or images have moved the tokens that these indices count.
        return Markers(fallback=FallbackReason.INCOMPATIBLE_VLLM)
    sent = None
    if truncated := prompt.get(rendering.TRUNCATION):
        by_index = truncation.read_markers(keys, truncated)
    else:
        sent = prompt.get(rendering.SENT_TOKENS)
        by_index = markers.read(keys, len(sent) if sent else rendering.num_tokens(prompt))
    if rendering.SENT_TOKENS in prompt:
        by_index = media.follow_indices(by_index, sent, prompt.get("prompt_token_ids", ()))
    from_chat: rendering.ChatMarkers | None = prompt.get(rendering.CHAT_MARKERS)
    if from_chat is None:
        return by_index
    if not by_index.spans and not by_index.fallback:
        return dataclasses.replace(
            from_chat.markers, gap_length=by_index.gap_length, are_automatic=not from_chat.asked_for
        )
    if from_chat.asked_for:
        raise ValueError(f"give {markers.STARTS} or {chat.KEY}, not both")
    return by_index


def _as_rendered(input_processor: Any, sent: Any, tokenization_kwargs: Any, request: Any) -> dict[str, Any]:
    """vLLM renders a raw prompt inside `process_inputs`, where the result cannot be seen. This stands in."""
    from vllm.renderers.inputs.preprocess import parse_model_prompt

    is_plain = request.prompt_embeds is None and not request.mm_features
    prompt = {
        "type": "token" if is_plain else "other",
        "prompt_token_ids": request.prompt_token_ids,
        "prompt_embeds": request.prompt_embeds,
    }
    if request.mm_features:
        prompt[rendering.SENT_TOKENS] = sent.get("prompt_token_ids") if isinstance(sent, dict) else None
    if tokenization_kwargs:
        renderer = input_processor.renderer
        tok_params = renderer.default_cmpl_tok_params.with_kwargs(**tokenization_kwargs)
        parsed = parse_model_prompt(input_processor.model_config, sent)
        prompt[rendering.TRUNCATION] = rendering.completion_truncation(renderer, tok_params, parsed, prompt)
    return prompt


@functools.cache
def _client_error() -> type[ValueError]:
    """vLLM's asynchronous engine takes a plain ValueError for a fault of its own, not the client's."""
    from vllm.exceptions import VLLMValidationError

    return type("SpanMarkerError", (VLLMValidationError, ValueError), {})
