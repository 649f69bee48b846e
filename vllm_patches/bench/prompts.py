"""An example as a prompt, in the model's chat template."""

from typing import Any

from vllm_patches.bench.data import BenchError, Example, Layout
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.prompt.builder import Prompt

_PLACE = "SPANCACHEPLACE"
_INSTRUCTION = "Answer the question from the documents, in a few words.\nQuestion: "
# As text, which every template shows.
_SEARCH = '<tool_call>\n{"name": "search", "arguments": {"folder": "notes"}}\n</tool_call>'

Message = dict[str, str]


def build(tokenizer: Any, example: Example, preamble: str = "") -> Prompt:
    """`preamble` goes just before the documents."""
    before, *between = _render(tokenizer, _messages(example)).split(_PLACE)
    if len(between) != len(example.documents):
        raise BenchError(f"the model's chat template leaves out the documents for {example.question!r}")
    parts: list[str | Span] = [before + preamble]
    for document, after in zip(example.documents, between, strict=True):
        parts += [Span(document), "\n\n", after]
    return build_prompt(tokenizer, parts)


def chat(example: Example, is_marked: bool) -> list[dict[str, object]]:
    """As the messages of a request to a server, with a part for each document."""
    documents = iter(example.documents)
    messages: list[dict[str, object]] = []
    for message in _messages(example):
        first, *rest = message["content"].split(_PLACE)
        parts: list[dict[str, object]] = [{"type": "text", "text": first}]
        for after in rest:
            parts.append({"type": "text", "text": next(documents), "cache_span": is_marked})
            parts.append({"type": "text", "text": after})
        messages.append({"role": message["role"], "content": [part for part in parts if part["text"]]})
    return messages


def _messages(example: Example) -> list[Message]:
    turns = [text for turn in example.history for text in turn] + [example.question]
    messages = [_message(("user", "assistant")[index % 2], text) for index, text in enumerate(turns)]
    first, layout, count = messages[0], example.layout, len(example.documents)
    num_in_system = {Layout.FIRST_IN_SYSTEM: 1, Layout.ALL_IN_SYSTEM: count}.get(layout, 0)
    places = _PLACE * (count - num_in_system)
    if layout is Layout.QUESTION_FIRST:
        first["content"] += "\n\n" + places
    elif layout is Layout.TOOL_RESULT:
        messages += [_message("assistant", _SEARCH), _message("tool", places)]
    else:
        first["content"] = places + ("" if example.system else _INSTRUCTION) + first["content"]
    system = example.system + "\n\n" * bool(num_in_system) + _PLACE * num_in_system
    return [_message("system", system), *messages] if system else messages


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _render(tokenizer: Any, messages: list[Message]) -> str:
    from jinja2 import TemplateError

    if not getattr(tokenizer, "chat_template", True):
        lines = ["Answer: " * (one["role"] == "assistant") + one["content"] for one in messages]
        return "\n".join([*lines, "Answer:"])
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except TemplateError as error:
        if messages[0]["role"] != "system":
            raise BenchError(f"the model's chat template refuses these messages: {error}") from error
    # Some templates refuse a system message.
    system, first, *rest = messages
    return _render(tokenizer, [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])
