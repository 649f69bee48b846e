"""An example as a prompt, in the model's chat template."""

from typing import Any

from vllm_patches.bench.data import Example
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.prompt.builder import Prompt

_PLACE = "SPANCACHEPLACE"
_INSTRUCTION = "Answer the question from the documents, in a few words.\nQuestion: "

Message = dict[str, str]


def build(tokenizer: Any, example: Example, preamble: str = "") -> Prompt:
    """`preamble` goes just before the documents."""
    before, after = _render(tokenizer, _messages(example)).split(_PLACE, 1)
    if example.answer_start:
        after += " " * after.endswith(":") + _answer_start(tokenizer, example.answer_start)
    parts: list[str | Span] = [before + preamble]
    for document in example.documents:
        parts += [Span(document), "\n\n"]
    return build_prompt(tokenizer, [*parts, after])


def _messages(example: Example) -> list[Message]:
    messages = []
    for turn in example.history:
        messages += [
            {"role": "user", "content": turn.question},
            {"role": "assistant", "content": turn.answer},
        ]
    messages.append({"role": "user", "content": example.question})
    messages[0]["content"] = _PLACE + ("" if example.system else _INSTRUCTION) + messages[0]["content"]
    return [{"role": "system", "content": example.system}, *messages] if example.system else messages


def _render(tokenizer: Any, messages: list[Message]) -> str:
    from jinja2 import TemplateError

    if not getattr(tokenizer, "chat_template", True):
        lines = ["Answer: " * (one["role"] == "assistant") + one["content"] for one in messages]
        return "\n".join([*lines, "Answer:"])
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except TemplateError:
        if messages[0]["role"] != "system":
            raise
    # Some templates refuse a system message.
    system, first, *rest = messages
    return _render(tokenizer, [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])


def _answer_start(tokenizer: Any, text: str) -> str:
    """Keep a last space only where it is a token of its own before a number.

    The first token that the model writes is then part of the code, and not a space that all would agree on.
    """
    alone, continued = (tokenizer.encode(one, add_special_tokens=False) for one in (text, text + "1234"))
    return text if continued[: len(alone)] == alone else text.rstrip()
