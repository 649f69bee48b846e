"""Serves a chat that its template refuses only for the order of its roles."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from vllm_patches.core import front_end
from vllm_patches.core.patch import Patch, Target
from vllm_patches.core.registry import registry

Message = dict[str, Any]
_BETWEEN = "\n\n"


def render(
    original: Callable[..., Any], model_config: Any, tokenizer: Any, conversation: Any, **kwargs: Any
) -> Any:
    try:
        return original(model_config, tokenizer, conversation, **kwargs)
    except Exception:
        tried = list(conversation)
        for mend in (system_first, joined):
            if (mended := mend(tried)) != tried:
                with contextlib.suppress(Exception):
                    prompt = original(model_config, tokenizer, mended, **kwargs)
                    registry.warn_once(
                        PATCH.name,
                        "the chat template refused an order of roles, so messages were moved or joined",
                        "Moved system text costs prefix hits.",
                    )
                    return prompt
            tried = mended
        raise


def system_first(messages: Sequence[Message]) -> list[Message]:
    """An image stays where it is, since vLLM has already put the images in order."""
    system = [one for one in messages if one["role"] == "system"]
    if not all(part.get("type") == "text" for one in system for part in _parts(one.get("content"))):
        return list(messages)
    return [*joined(system), *(one for one in messages if one["role"] != "system")]


def joined(messages: Sequence[Message]) -> list[Message]:
    """Neighbours of one role become one message, unless either has more than its content."""
    result: list[Message] = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] and _is_plain(result[-1]) and _is_plain(message):
            first, second = (one.get("content") or "" for one in (result[-1], message))
            is_text = isinstance(first, str) and isinstance(second, str)
            content = (
                first + _BETWEEN + second if is_text else [*_parts(first), *_parts(_BETWEEN), *_parts(second)]
            )
            result[-1] = {**result[-1], "content": content}
        else:
            result.append(message)
    return result


def _is_plain(message: Message) -> bool:
    return message["role"] != "tool" and not any(message[key] for key in message.keys() - {"role", "content"})


def _parts(content: Any) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


PATCH = Patch(
    name="strict_roles",
    purpose="Move late system messages and join neighbours, if the chat template refuses them.",
    upstream="https://github.com/vllm-project/vllm/issues/41114",
    remove_when="vLLM mends the order of roles for every API",
    versions=">=0.30",
    tested="0.36.0",
    check=front_end.must_be_python,
    optional=True,
    targets=[
        Target(
            "vllm.renderers.hf",
            "safe_apply_chat_template",
            wrap=render,
            params=["model_config", "tokenizer", "conversation"],
        )
    ],
)
