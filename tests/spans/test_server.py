"""A real `vllm serve`, driven with the `openai` package."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from packaging.version import Version

from tests.spans.helpers import CHAT_ANCHOR, Case, doc, text
from tests.spans.server import SMALL_POOL, serve
from vllm_patches.spans.fallbacks import IgnoredMarker

GAP, AUTO = 8, 150
WORDS = [
    "harbour",
    "stone",
    "lamp",
    "winter",
    "market",
    "river",
    "clock",
    "bridge",
    "salt",
    "garden",
    "tower",
]


def prose(seed, words=50):
    return " ".join(random.Random(seed).choices(WORDS, k=words)) + "."


def part(content, marker=True):
    return {"type": "text", "text": content} | ({} if marker is None else {"cache_span": marker})


def user(*parts):
    return [{"role": "user", "content": [part(one, None) if isinstance(one, str) else one for one in parts]}]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    policy = ["--gap-policy-name", "span_aware", "--gap-policy-config", json.dumps({"gap_length": GAP})]
    arguments = [*SMALL_POOL, *policy, "--async-scheduling", "--fail-on-environ-validation"]
    arguments.append("--trust-request-chat-template")
    if Version(version("vllm")).release >= (0, 36):
        # Earlier releases take token ids in `kv_transfer_params` without being told to.
        arguments.append("--enable-prompt-token-ids")
    variables = {"VLLM_V1_SPANS_GAP_LENGTH": "3", "VLLM_V1_SPANS_AUTO_MIN_TOKENS": str(AUTO)}
    variables["VLLM_V1_SPANS_ROUTES"] = "1"
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(
        tiny("llama", chat=True), log, *arguments, spawns=True, VLLM_LOG_STATS_INTERVAL="1", **variables
    ) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(tiny):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny("llama", chat=True))


@pytest.fixture
def client(server):
    assert server.reset(), "a block is still held"
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


def chat(client, messages, extra_body=None, **options):
    options = {"model": "model", "max_tokens": 1, "temperature": 0} | options
    return client.chat.completions.create(messages=messages, extra_body=extra_body, **options)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def reused(client, messages, **options):
    """Leaving out the one block of the chat template that is a prefix hit."""
    return cached(chat(client, messages, **options)) - 16


def spliceable(tokenizer, *documents, gap=GAP):
    return sum(len(tokenizer.encode(document)) - gap for document in documents)


def test_a_plain_chat_request_hits_in_a_new_order(client, tokenizer):
    assert cached(chat(client, user(part(prose(1)), part(prose(2)), "Why?"))) == 0
    assert reused(client, user("Now:", part(prose(2)), part(prose(1)), "How?")) == spliceable(
        tokenizer, prose(1), prose(2)
    )


def test_chat_has_stock_tokens_and_matches_the_reference(client, tiny, tokenizer):
    from tests.spans.reference import Reference

    body = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = chat(
        client, user("Read:", part(prose(1)), "Why?"), body, logprobs=True, top_logprobs=10, max_tokens=4
    )
    tokens, choice = reply.prompt_token_ids, reply.choices[0]
    assert tokens == chat(client, user("Read:", prose(1), "Why?"), body).prompt_token_ids
    start = len(tokenizer.encode(f"{CHAT_ANCHOR}Read:\n"))
    reference = Reference(tiny("llama", chat=True), tokenizer.encode(CHAT_ANCHOR))
    expected = reference.logprobs(
        tokens, [(start, start + len(tokenizer.encode(prose(1))))], GAP, choice.token_ids
    )
    for step, row in zip(choice.logprobs.content, expected, strict=True):
        for top in step.top_logprobs:
            assert top.logprob == pytest.approx(row[int(top.token.split(":")[1])].item(), abs=1e-3)


def test_streaming_reports_the_reuse_and_gives_the_same_text(client, tokenizer):
    chat(client, user(part(prose(1)), "Why?"))
    messages = user("Now:", part(prose(1)), "How?")
    chunks = list(chat(client, messages, max_tokens=6, stream=True, stream_options={"include_usage": True}))
    assert cached(chunks[-1]) == 16 + spliceable(tokenizer, prose(1))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert streamed == chat(client, messages, max_tokens=6).choices[0].message.content


def test_repeated_empty_padded_and_non_latin_parts(client, tokenizer):
    japanese = "灯台は花崗岩でできていて、冬の港を照らす。" * 2
    chat(client, user(part(prose(1)), part(japanese)))
    content = user(
        "Now:",
        prose(1),
        part(""),
        part(f"  {prose(1)}\n\n"),
        part(" "),
        part(japanese),
        part(prose(1)),
        "Why?",
    )
    # The padded copy's first word merges with a space.
    assert 0 <= spliceable(tokenizer, prose(1), prose(1), japanese) - reused(client, content) <= 2


def test_long_parts_and_tool_messages_mark_themselves(client, tokenizer):
    long, longer, short = prose(1, AUTO), prose(2, AUTO + 10), prose(3)
    chat(client, user(long, longer, short, "Why?"))
    assert reused(client, user("Now:", short, longer, "How?")) == spliceable(tokenizer, longer)
    assert reused(client, user("Not this:", part(longer, False), "How?")) == 0
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": long},
    ]
    assert reused(client, messages) == spliceable(tokenizer, long)


def test_indices_and_gap_length_in_xargs_on_completions_and_chat(client, tokenizer):
    def complete(case):
        body = {"vllm_xargs": case.markers | {"gap_length": 5}}
        return client.completions.create(model="model", prompt=case.tokens, max_tokens=1, extra_body=body)

    complete(Case.of(text(0, 9), doc(1, 50), text(2, 3)))
    assert cached(complete(Case.of(text(3, 4), doc(1, 50), text(2, 3)))) == 45
    chat(client, user(part(prose(1)), "Why?"))
    start, length = len(tokenizer.encode(f"{CHAT_ANCHOR}Now:\n")), len(tokenizer.encode(prose(1)))
    xargs = {"span_starts": [start], "cross_span_starts": [start + length], "gap_length": 2}
    assert reused(client, user("Now:", prose(1), "How?"), extra_body={"vllm_xargs": xargs}) == length - 2
    assert (
        reused(client, user("So:", part(prose(1)), "?"), extra_body={"vllm_xargs": {"gap_length": 0}})
        == length
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "xargs", "key"),
    [
        ([part("Hello", "yes")], None, "cache_span"),
        ([part("a")] * 4097, None, "cache_span"),
        ([part("Hello")], {"span_starts": [3]}, "span_starts"),
        (["Hello"], {"span_starts": [5, 2]}, "span_starts"),
        (["Hello"], {"span_starts": "3"}, "span_starts"),
        (["Hello"], {"span_starts": list(range(5000))}, "span_starts"),
        (["Hello"], {"cross_span_starts": [9999]}, "cross_span_starts"),
        (["Hello"], {"gap_length": -2}, "gap_length"),
        (["Hello"], {"span_cache": "no"}, "span_cache"),
        (["Hello"], {"span_cache": 2}, "span_cache"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_markers_get_a_400_that_names_the_key(client, content, xargs, key, stream):
    with pytest.raises(openai.BadRequestError, match=key):
        chat(client, user(*content), {"vllm_xargs": xargs}, stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_bad_indices_on_completions_get_a_400_too(client, stream):
    body = {"vllm_xargs": {"span_starts": [3]}}
    with pytest.raises(openai.BadRequestError, match="span_starts"):
        client.completions.create(model="model", prompt=[5, 6, 7], extra_body=body, stream=stream)


def post(server, path, **body):
    return httpx.post(f"{server.url}{path}", json={"model": "model", **body}, timeout=60)


def reused_by(server, path, **body):
    """The span tokens that a request reuses."""
    before = server.metric("span_cache_reused_tokens_total")
    post(server, path, **body).raise_for_status()
    return server.metric("span_cache_reused_tokens_total") - before


def ignored(server):
    labels = (kind.label for kind in IgnoredMarker)
    return Counter(
        {label: server.metric("span_cache_ignored_markers_total", reason=label) for label in labels}
    )


CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ONE_TOKEN = {CHAT: {"max_tokens": 1}, RESPONSES: {"max_output_tokens": 1}, MESSAGES: {"max_tokens": 1}}
MARKED = {"cache_span": True}
ASK = {"role": "user", "content": "Find it."}
TOOL_USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
FUNCTION_CALL = {"type": "function_call", "call_id": "1", "name": "search", "arguments": "{}"}


def input_text(content, marker=True):
    return part(content, marker) | {"type": "input_text"}


def tool_result(content, **keys):
    block = {"type": "tool_result", "tool_use_id": "1", "content": content, **keys}
    return [ASK, TOOL_USE, {"role": "user", "content": [block]}]


def function_output(output, **keys):
    return [ASK, FUNCTION_CALL, {"type": "function_call_output", "call_id": "1", "output": output, **keys}]


WAYS_TO_MARK = {
    "chat message": (CHAT, {"messages": [ASK, {"role": "user", "content": prose(1), **MARKED}]}),
    "chat message of parts": (CHAT, {"messages": [user(part(prose(2), False), prose(1))[0] | MARKED]}),
    "responses part": (RESPONSES, {"input": user(input_text("Now:", None), input_text(prose(1)))}),
    "responses message": (RESPONSES, {"input": [ASK, {"role": "user", "content": prose(1), **MARKED}]}),
    "responses tool output": (RESPONSES, {"input": function_output(prose(1), **MARKED)}),
    "responses tool output's part": (RESPONSES, {"input": function_output([input_text(prose(1))])}),
    "anthropic block": (MESSAGES, {"messages": user(prose(1), part(prose(1)), "How?")}),
    "anthropic only block": (MESSAGES, {"messages": [ASK, *user(part(prose(1)))]}),
    "anthropic message": (MESSAGES, {"messages": [ASK, {"role": "user", "content": prose(1), **MARKED}]}),
    "anthropic system": (MESSAGES, {"system": [part("Read:\n", None), part(prose(1))], "messages": [ASK]}),
    "anthropic tool result": (MESSAGES, {"messages": tool_result(prose(1), **MARKED)}),
    "anthropic tool result's block": (
        MESSAGES,
        {"messages": tool_result([part("1:", None), part(prose(1))])},
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_MARK)
def test_a_document_from_a_chat_is_reused_however_it_is_marked(client, server, tokenizer, way):
    chat(client, user(part(prose(1)), part(prose(2)), "Why?"))
    path, body = WAYS_TO_MARK[way]
    before = ignored(server)
    assert reused_by(server, path, **body, **ONE_TOKEN[path]) == spliceable(tokenizer, prose(1))
    assert ignored(server) == before


def test_marking_anthropic_blocks_leaves_the_prompt_as_it_is(client, server):
    def answer(marker):
        system = [part(prose(1), marker), part(prose(2), marker)]
        messages = tool_result([part(prose(3), marker), part(prose(4), marker)])
        options = {"max_tokens": 6, "temperature": 0, "vllm_xargs": {"gap_length": 999}}
        return post(server, MESSAGES, system=system, messages=messages, **options).json()

    marked, unmarked = answer(True), answer(None)
    assert marked["content"] == unmarked["content"]
    # Only a prompt with the very same tokens can be a prefix hit up to its last block.
    assert unmarked["usage"]["cache_read_input_tokens"] > 200
    assert unmarked["usage"]["input_tokens"] <= 16


def test_an_anthropic_block_can_be_exempt_from_automatic_marking(client, server, tokenizer):
    long = prose(1, AUTO)
    chat(client, user(long, "Why?"))
    assert reused_by(server, MESSAGES, messages=tool_result(long, cache_span=False), max_tokens=1) == 0
    assert reused_by(server, MESSAGES, messages=tool_result(long), max_tokens=1) == spliceable(
        tokenizer, long
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        (RESPONSES, {"input": "Hello", "vllm_xargs": {"span_starts": [9999]}}, "span_starts"),
        (RESPONSES, {"input": user(input_text("Hello", "yes"))}, "cache_span"),
        (RESPONSES, {"input": function_output("Hello", cache_span=1)}, "input[2].cache_span"),
        (MESSAGES, {"messages": [ASK], "vllm_xargs": {"span_starts": [9999]}}, "span_starts"),
        (MESSAGES, {"messages": [ASK], "system": [part("Hello", "yes")]}, "system[0].cache_span"),
        (MESSAGES, {"messages": user(part("Hello")), "vllm_xargs": {"span_starts": [3]}}, "not both"),
        (CHAT, {"messages": [ASK | {"cache_span": "yes"}]}, "messages[0].cache_span"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_markers_get_a_400_in_every_api(server, path, body, key, stream):
    reply = post(server, path, **body, **ONE_TOKEN[path], stream=stream)
    assert reply.status_code == 400
    assert key in reply.json()["error"]["message"]


def nested_tool_results(depth):
    content = ["x"]
    for _ in range(depth):
        content = [{"type": "tool_result", "content": content}]
    return content


@pytest.mark.parametrize(
    "content",
    [
        nested_tool_results(1),
        nested_tool_results(350),
        [
            {
                "type": "tool_result",
                "content": [None, 1, ["x"], {"type": ["text"]}, {"type": "text", "text": 1}],
            }
        ],
    ],
    ids=["string", "deep", "other values"],
)
def test_whatever_vllm_leaves_out_of_a_tool_result_is_served(server, content):
    assert post(server, MESSAGES, messages=tool_result(content), max_tokens=1).status_code == 200


def test_too_many_marked_anthropic_blocks_are_refused_before_the_rest_are_read(server):
    blocks = [*[part("a")] * 4097, part("a", "malformed")]
    reply = post(server, MESSAGES, messages=user(*blocks), max_tokens=1)
    assert (reply.status_code, "4096 spans at most" in reply.text) == (400, True)


def test_too_many_exempt_anthropic_blocks_exempt_the_request_and_its_markers_still_work(
    client, server, tokenizer
):
    long = prose(1, AUTO)
    chat(client, user(long, part(prose(2)), "Why?"))
    # vLLM leaves these out, so that the prompt stays short.
    exempt = [{"type": "tool_result", "content": [part("a", False)] * 4097}]
    messages = [*tool_result(exempt), *user(part(long, False), part(prose(2)), "How?")]
    assert reused_by(server, MESSAGES, messages=messages, max_tokens=1) == spliceable(tokenizer, prose(2))


# As in Qwen3, a tool's response is not a new question, so the reasoning before it is kept.
TESTS_FOR_TOOL_RESPONSES = """
{%- set last = messages[-1].content -%}
{%- set is_response = last.startswith('<tool_response>') and last.endswith('</tool_response>') -%}
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{% if message.role == 'assistant' and is_response %}<think>REASONING</think>{% endif -%}
{% if is_response or not loop.last %}{{ message.content }}{% else %}QUESTION{% endif %}<|im_end|>
{% endfor -%}
<|im_start|>assistant
""".replace("REASONING", prose(9, 20))


@pytest.mark.parametrize(
    "question", ["{{ message.content }}", "{{ message.content[:9] }}", "{{ raise_exception('no') }}"]
)
def test_a_marker_is_honoured_where_the_template_tests_the_form_of_the_text(
    client, server, tokenizer, question
):
    response = f"<tool_response>\n{prose(1)}\n</tool_response>"
    chat(client, user(part(response), "Why?"))
    messages = [
        # Long, so that the two renderings start alike and differ only further on.
        {"role": "user", "content": prose(8)},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": response, **MARKED},
    ]
    template = TESTS_FOR_TOOL_RESPONSES.replace("QUESTION", question)
    num_reused = reused_by(server, CHAT, messages=messages, chat_template=template, max_tokens=1)
    assert num_reused == spliceable(tokenizer, response)


GOOD = user("Now:", part(prose(1)), "How?")
TYPO = {"type": "text", "text": "Hello", "cache_spans": True}
GOOD_INPUT = user(input_text("Now:", None), input_text(prose(1)))
TOOL = {"name": "search", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("unknown_key", CHAT, {"messages": [*user(TYPO, TYPO), *GOOD]}),
        ("unknown_key", CHAT, {"messages": GOOD, "vllm_xargs": {"gap_lenght": 3}}),
        ("unknown_key", CHAT, {"messages": GOOD, "span_cache": False}),
        ("unknown_key", MESSAGES, {"messages": [*user(TYPO), *GOOD]}),
        ("tool", CHAT, {"messages": GOOD, "tools": [{"function": TOOL, **MARKED}], "tool_choice": "none"}),
        ("tool", CHAT, {"messages": GOOD, "tools": [{"function": TOOL | MARKED}], "tool_choice": "none"}),
        (
            "tool",
            RESPONSES,
            {"input": GOOD_INPUT, "tools": [{"type": "function", **TOOL, **MARKED}], "tool_choice": "none"},
        ),
        (
            "tool",
            MESSAGES,
            {
                "messages": GOOD,
                "tools": [{"name": "search", "input_schema": {}, **MARKED}],
                "tool_choice": {"type": "none"},
            },
        ),
        ("not_text", MESSAGES, {"messages": [ASK, TOOL_USE | MARKED, *GOOD]}),
        ("not_text", RESPONSES, {"input": [{"role": "assistant", "content": "Yes.", **MARKED}, *GOOD_INPUT]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ignored_marker_is_counted_and_the_good_ones_work(client, server, tokenizer, kind, path, body):
    chat(client, user(part(prose(1)), "Why?"))
    before = ignored(server)
    assert reused_by(server, path, **body, **ONE_TOKEN[path]) == spliceable(tokenizer, prose(1))
    assert ignored(server) - before == {kind: 1}


def test_a_typo_is_logged_once(client, server):
    for _ in range(2):
        chat(client, user(TYPO))
    assert (
        len(re.findall(r"is ignored; (?:cache_span|gap_length|span_cache) goes", server.log.read_text())) == 1
    )


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("beam_search", {"use_beam_search": True}),
        ("no_chat_template", {"kv_transfer_params": {"prompt_token_ids": text(0, 9)}}),
    ],
)
def test_markers_are_counted_where_vllm_passes_none_on(client, server, kind, body):
    before = ignored(server)
    assert reused_by(server, CHAT, messages=GOOD, max_tokens=1, **body) == 0
    assert ignored(server) - before == {kind: 1}


@pytest.mark.parametrize("way", ["chat message", "responses part", "anthropic system"])
def test_the_off_switch_works_in_every_api(client, server, way):
    chat(client, user(part(prose(1)), "Why?"))
    path, body = WAYS_TO_MARK[way]
    assert reused_by(server, path, **body, **ONE_TOKEN[path], vllm_xargs={"span_cache": False}) == 0
    assert reused_by(server, path, **body, **ONE_TOKEN[path], vllm_xargs={"span_cache": True}) > 0


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("path", ["/v1/completions", CHAT])
def test_indices_follow_the_text_through_truncation(client, server, tokenizer, path, side):
    chat(client, user(part(prose(1)), "Why?"))
    before, after = f"{prose(2, 100)}\n", f"\n{prose(3, 100)}"
    whole = before + prose(1) + after
    body = {"messages": [{"role": "user", "content": whole}]} if path == CHAT else {"prompt": whole}
    start = len(tokenizer.encode(CHAT_ANCHOR + before if path == CHAT else before))
    xargs = {"span_starts": [start], "cross_span_starts": [start + len(tokenizer.encode(prose(1)))]}
    body |= {"max_tokens": 1, "truncate_prompt_tokens": 200, "truncation_side": side, "vllm_xargs": xargs}
    assert reused_by(server, path, **body) == spliceable(tokenizer, prose(1))


def test_structured_output_and_several_choices(client, tokenizer):
    chat(client, user(part(prose(1)), "Why?"))
    body = {"structured_outputs": {"choice": ["granite", "slate"]}}
    reply = chat(client, user("Now:", part(prose(1)), "Which?"), body, max_tokens=9, n=2, temperature=1)
    assert [choice.message.content in ("granite", "slate") for choice in reply.choices] == [True, True]
    assert cached(reply) >= spliceable(tokenizer, prose(1))


def test_metrics_count_spans_and_no_internal_requests(client, server, tokenizer):
    names = [f"span_cache_{name}_total" for name in ("hits", "misses", "reused_tokens", "recomputed_tokens")]
    names += ["request_success_total", "time_to_first_token_seconds_count", "prompt_tokens_total"]
    before = [server.metric(name) for name in names]
    replies = [
        chat(client, user(part(prose(1)), part(prose(2)), "Why?")),
        chat(client, user("Now:", part(prose(2)), "How?")),
        chat(client, user("Exactly:", part(prose(2)), "How?"), {"prompt_logprobs": 1}),
    ]
    added = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    prompt_tokens = sum(reply.usage.prompt_tokens for reply in replies)
    assert added == [1, 2, spliceable(tokenizer, prose(2)), 3 * GAP, 3, 3, prompt_tokens]
    assert server.metric("span_cache_fallbacks_total", reason="prompt_logprobs") == 1


def test_the_retrieval_example_reuses_its_documents(client, server, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text(f"Chapter{number} {prose(number)}")
    script = Path(__file__).parents[2] / "examples" / "retrieval_client.py"
    command = [sys.executable, script, tmp_path, "Chapter0?", "Chapter2?", "--url", f"{server.url}/v1"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first, second = map(int, re.findall(r"(\d+) of \d+ tokens reused", printed))
    assert first == 0
    assert second > 120


def test_a_short_soak(client, server):
    from benchmarks.soak import TOLERANCE, soak

    result = asyncio.run(soak(server, requests=120, clients=32))
    assert (result.alive, result.every_block_returned, result.finished) == (True, True, 108)
    assert result.preemptions > 0 < result.span_hits
    assert result.largest_difference < TOLERANCE


def test_the_log_tells_that_it_works(client, server):
    chat(client, user(part(prose(1)), "Why?"))
    chat(client, user("Now:", part(prose(1)), "How?"), {"ignore_eos": True}, max_tokens=150)
    assert httpx.get(f"{server.url}/health").is_success
    assert "span_cache: self-check passed" in server.log.read_text()
    assert re.search(r"span_cache: hits \d+", server.log.read_text())


# Last, since it ends the server.
def test_a_load_whose_engine_is_killed_gets_a_500_and_the_server_exits(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
    # A load waits while the engine is paused.
    httpx.post(f"{server.url}/pause").raise_for_status()
    with ThreadPoolExecutor() as pool:
        load = pool.submit(httpx.post, f"{server.url}/v1/spans", json={"documents": [prose(1)]}, timeout=30)
        time.sleep(1)
        assert not load.done()
        engine.kill()
        assert load.result().status_code == 500
    assert server.process.wait(60) is not None
