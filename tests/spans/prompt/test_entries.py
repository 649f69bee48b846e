"""Entries of `documents` and `tools`, through vLLM's renderer and templates of several layouts."""

import json

import pytest

from tests.spans.features.discovery import traffic
from tests.spans.features.discovery.traffic import prose, tool, user
from tests.spans.helpers import environment
from vllm_patches.spans.hooks.frontend.rendering import CHAT_MARKERS

MESSAGES = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
TEMPLATES = {
    "one list": "[TOOLS]{{ tools | tojson }}[/TOOLS]" + MESSAGES,
    "indented": MESSAGES + "{% for tool in tools %}{{ tool | tojson(indent=4) }}\n\n{% endfor %}Go on.",
    "not JSON, and the names again": (
        "Tools:{% for tool in tools %}\n<function name={{ tool.function.name }}>\n"
        "{{ tool.function.description }}"
        "{% for name, one in tool.function.parameters.properties.items() %}\n"
        "{{ name }}: {{ one.description }}"
        "{% endfor %}\n</function>{% endfor %}\nCall one of{% for tool in tools %} {{ tool.function.name }}"
        "{% endfor %}.\n" + MESSAGES
    ),
}
ESCAPED = f'She said "no".\n\tCafé \\ 東京\n{prose(0)}'


@pytest.fixture(scope="module")
def renderer(real_vllm):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    model = ModelConfig(traffic.GRANITE, dtype="float32", max_model_len=4096)
    return renderer_from_config(VllmConfig(model_config=model, device_config=DeviceConfig("cpu")))


@pytest.fixture
def sources(renderer):
    """The text of each span's source, or None if the prompt has no markers at all."""
    from vllm.renderers import ChatParams

    def render(messages=None, template=None, min_tokens=40, **arguments):
        params = ChatParams(chat_template=template, chat_template_kwargs={"tokenize": False, **arguments})
        with environment(VLLM_V1_SPANS_AUTO_MIN_TOKENS=str(min_tokens)):
            (prompt,) = renderer.render_chat([messages or [user("Why?")]], params)[1]
        (stock,) = renderer.render_chat([messages or [user("Why?")]], params)[1]
        tokens = prompt["prompt_token_ids"]
        assert tokens == stock["prompt_token_ids"]
        if CHAT_MARKERS not in prompt:
            return None
        spans = prompt[CHAT_MARKERS].markers.spans
        return [
            renderer.tokenizer.decode([*one.head, *tokens[one.start : one.end], *one.tail]) for one in spans
        ]

    return render


def test_a_documents_text_is_a_span_as_the_template_escapes_it_and_without_its_id(sources):
    documents = [
        {"doc_id": str(rank), "text": text} for rank, text in enumerate([ESCAPED, "Short.", prose(1)])
    ]
    assert sources(documents=documents) == [json.dumps(ESCAPED, ensure_ascii=False)[1:-1], prose(1)]


def test_each_long_tool_is_a_span_whole(sources):
    short = {"type": "function", "function": {"name": "wait"}}
    assert sources(tools=[tool(1), short, tool(2)]) == [json.dumps(tool(1)), json.dumps(tool(2))]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_tool_has_the_same_source_in_any_place_and_any_subset(sources, template):
    first, second, third = sources(template=template, tools=[tool(1), tool(2), tool(3)])
    assert sources(template=template, tools=[tool(3), tool(1)]) == [third, first]
    assert sources(template=template, tools=[tool(2)]) == [second]
    assert prose(2, 30) in second
    assert tool(3)["function"]["name"] not in second


def test_tools_documents_and_parts_are_spans_together(sources):
    messages = [
        user([{"type": "text", "text": prose(3), "cache_span": True}, {"type": "text", "text": "Why?"}])
    ]
    found = sources(messages, tools=[tool(1)], documents=[{"text": prose(2)}])
    assert found == [json.dumps(tool(1)), prose(2), prose(3)]


def test_entries_that_are_short_exempt_unrendered_or_not_asked_for_leave_no_markers(sources):
    entries = {"tools": [tool(1)], "documents": [{"text": prose(2)}]}
    assert sources(min_tokens=0, **entries) is None
    assert sources(min_tokens=1000, **entries) is None
    assert sources(template=MESSAGES, **entries) is None
    assert sources(**{name: [one | {"cache_span": False}] for name, (one,) in entries.items()}) is None
