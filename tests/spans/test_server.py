"""A real `vllm serve`, driven with the `openai` package."""

import asyncio
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.spans.helpers import CHAT_ANCHOR, Case, doc, text
from tests.spans.server import SMALL_POOL, serve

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
    variables = {"VLLM_V1_SPANS_GAP_LENGTH": "3", "VLLM_V1_SPANS_AUTO_MIN_TOKENS": str(AUTO)}
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(
        tiny("llama", chat=True), log, *arguments, VLLM_LOG_STATS_INTERVAL="1", **variables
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
