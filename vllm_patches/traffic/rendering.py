"""A logged request as its prompts and their spans, through vLLM's own renderer."""

import asyncio
import functools
import re
from array import array
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache, cached

from vllm_patches.spans.hooks.frontend import endpoints, inputs
from vllm_patches.spans.prompt import markers
from vllm_patches.traffic import log
from vllm_patches.traffic.log import Line, Unusable
from vllm_patches.traffic.simulation import Sent

_REMEMBERED_TOKENS = 1 << 22
_MEDIA = re.compile(r"image|video|audio|file|document|embeds")
# The keys that decide a prompt. vLLM would refuse some others that another provider took.
_KEYS = (
    *("messages", "prompt", "input", "instructions", "system", "tools", "documents", "vllm_xargs"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("truncate_prompt_tokens", "truncation_side"),
)


class _WithoutThreads(asyncio.SelectorEventLoop):
    """With one request at a time, handing its work to a thread only takes longer."""

    def run_in_executor(self, executor: object, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore
        future = self.create_future()
        future.set_result(func(*args))
        return future


class Renderer:
    def __init__(self, config: Any) -> None:
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
        from vllm.renderers import renderer_from_config
        from vllm.renderers.online_renderer import OnlineRenderer

        base, self._loop = renderer_from_config(config), _WithoutThreads()
        self.tokenizer = base.tokenizer
        _remember_documents(self.tokenizer)
        self._online = OnlineRenderer(config.model_config, base, request_logger=None)
        merges = AnthropicServingMessages._should_merge_inline_system(self._online)
        self._to_chat = functools.partial(
            AnthropicServingMessages.to_chat_completion_request, merge_inline_system=merges
        )

    def render(self, line: Line) -> list[Sent]:
        """Raises `Unusable`. Nothing that a line points to is fetched."""
        body = line.body
        if any(_MEDIA.search(key) for one in log.parts_of(body) for key in (str(one.get("type")), *one)):
            raise Unusable("has an image, a sound or a file")
        if body.get("previous_response_id"):
            raise Unusable("continues a stored response")
        try:
            given = {key: body[key] for key in _KEYS if body.get(key) is not None}
            prompts, extra_args = self._loop.run_until_complete(self._prompts(line.path, given))
            found = [inputs.markers_of(prompt, extra_args) for prompt in prompts]
        except Unusable:
            raise
        except Exception as error:
            raise Unusable(f"is refused by vLLM ({_cause(error)})") from None
        # Each model has a cache of its own.
        salt, off = ascii((body.get("model"), body.get("cache_salt"))), markers.is_turned_off(extra_args)
        return [
            Sent(
                array("i", prompt["prompt_token_ids"]),
                {markers.SWITCH: False} if off else markers.write(one) if one else None,
                salt,
            )
            for prompt, one in zip(prompts, found, strict=True)
        ]

    async def _prompts(self, path: str, body: dict[str, Any]) -> tuple[list[Any], dict[str, object]]:
        from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest
        from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

        # Tools are in the prompt all the same, and then need no parser.
        no_calls = {"tool_choice": "none"} if "tools" in body else {}
        if path == log.COMPLETIONS:
            request = CompletionRequest(**body, max_tokens=1)
            result = await self._online.render_completion(request)
        elif path == log.RESPONSES:
            result = await self._online.render_responses(request := ResponsesRequest(**body, **no_calls))
        elif path == log.CHAT:
            result = await self._online.render_chat(request := ChatCompletionRequest(**body, **no_calls))
        else:
            body = body | {"model": "model", "max_tokens": 1}
            original = AnthropicMessagesRequest(**body)
            request = self._to_chat(original).model_copy(update=no_calls)
            with endpoints.carrying_markers(body, original, self._to_chat):
                result = await self._online.render_chat(request)
        if error := getattr(result, "error", None):
            raise ValueError(error.message)
        prompts = (
            result[1]
            if isinstance(result, tuple)
            else result
            if isinstance(result, list)
            else [result.engine_input]
        )
        return prompts, request.vllm_xargs or {}


def _remember_documents(tokenizer: Any) -> None:
    """Tokenise each document once. A server must not: a tenant could time what another has sent."""
    encode = tokenizer.encode
    packed = cached(LRUCache(_REMEMBERED_TOKENS, len))(
        lambda *args, **keys: array("i", encode(*args, **keys))
    )
    tokenizer.encode = lambda *args, **keys: packed(*args, **keys).tolist()


def _cause(error: Exception) -> str:
    """Without the request's text, and without numbers that would make each line a cause of its own."""
    if errors := getattr(error, "errors", None):
        return f"a malformed {next(iter(errors()[0]['loc']), 'request')}"
    if "maximum context length" in str(error):
        return "too long for the model"
    return re.sub(r"\d+", "N", str(error).partition("\n")[0])[:100]
