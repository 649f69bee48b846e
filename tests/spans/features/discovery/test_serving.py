"""A real `vllm serve` with two API servers, on which one variable turns the span cache and discovery on."""

import itertools
import json
import random

import httpx
import pytest

from tests.spans.features.discovery import traffic
from tests.spans.features.discovery.traffic import prose, question, tool, user
from tests.spans.server import serve

DOCUMENTS = [prose(number, 140 + 5 * number) for number in range(8)]
TOOLS = [tool(number) for number in range(8)]
# The default policy does not splice spans that are as alike as these tools.
TOOL_GAPS = {"gap_length": 32}


def tools(chosen, asked):
    return {"messages": [user(asked)], "tools": chosen, "tool_choice": "none", "vllm_xargs": TOOL_GAPS}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    arguments = ["--max-model-len=2048", "--kv-cache-memory-bytes=256M", "--api-server-count=2"]
    variables = {"VLLM_PATCHES_SPAN_CACHE": "", "VLLM_V1_SPANS_DISCOVER": "1", "VLLM_V1_SPANS_ROUTES": "1"}
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(tiny("llama", chat=traffic.GRANITE), log, *arguments, **variables) as running:
        yield running


def send(server, salt, **body):
    """The reply's cached tokens, and the prompt's token ids. Each call has a connection of its own."""
    path = "chat/completions" if "messages" in body else "completions"
    body |= {"model": "model", "max_tokens": 1, "cache_salt": salt, "return_token_ids": True}
    reply = httpx.post(f"{server.url}/v1/{path}", json=body, timeout=60).raise_for_status().json()
    tokens = reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], tokens


def send_marked(server, salt, tokens, entries):
    """The same tokens, with each entry marked by hand."""
    tokenizer = traffic.tokenizer_of(traffic.GRANITE)
    text, ends = (
        tokenizer.decode(tokens),
        list(itertools.accumulate(len(tokenizer.decode([t])) for t in tokens)),
    )
    starts, stops = [], []
    for entry in entries:
        whole = entry if isinstance(entry, str) else json.dumps(entry)
        first = text.index(whole)
        # Its first and last tokens may have merged with their neighbours.
        starts.append(next(index for index, end in enumerate(ends) if end > first + len(whole.split()[0])))
        stops.append(next(index for index, end in enumerate(ends) if end >= first + len(whole) - 3))
    keys = {"span_starts": starts, "cross_span_starts": stops} | (TOOL_GAPS if entries[0] in TOOLS else {})
    return send(server, salt, prompt=tokens, vllm_xargs=keys)[0]


@pytest.mark.parametrize("layout", [traffic.numbered, traffic.documents_field, tools, traffic.plain_text])
def test_after_two_sights_discovery_reuses_most_of_what_marking_by_hand_does(server, layout, record_property):
    generator, corpus, name = random.Random(5), TOOLS if layout is tools else DOCUMENTS, layout.__name__
    sights, orders, discovered, marked = [0] * len(corpus), [], [], []
    while len(marked) < 6:
        order = generator.sample(range(len(corpus)), generator.randint(3, 5))
        if any(earlier[: len(order)] == order for earlier in orders):
            # Stock vLLM would hit all of it, so discovery leaves it exact.
            continue
        orders.append(order)
        entries = [corpus[number] for number in order]
        cached, tokens = send(server, name, **layout(entries, question(sum(sights))))
        by_hand = send_marked(server, f"{name} marked", tokens, entries)
        if min(sights) >= 2:
            discovered.append(cached)
            marked.append(by_hand)
        for number in order:
            sights[number] += 1
    record_property("share", sum(discovered) / sum(marked))
    assert min(marked) > 250
    assert sum(discovered) >= 0.85 * sum(marked)


def test_a_loaded_document_is_reused_at_first_sight_by_its_own_salt_until_it_is_removed(server):
    def cached(salt, *order):
        return send(server, salt, **traffic.joined([DOCUMENTS[number] for number in order], question(order)))[
            0
        ]

    body = {"documents": DOCUMENTS[:5], "cache_salt": "library"}
    loaded = httpx.post(f"{server.url}/v1/spans", json=body, timeout=60).raise_for_status().json()["data"]
    assert cached("another", 2, 0, 1) == 0
    assert cached("library", 2, 0, 1) > 0.75 * sum(one["tokens"] for one in loaded[:3])
    httpx.delete(f"{server.url}/v1/spans/{loaded[3]['id']}").raise_for_status()
    # Were it still a span, the first of these would store it again for the second.
    assert max(cached("library", 3), cached("library", 5, 3)) < 32


def test_the_start_says_that_discovery_is_on_and_no_request_is_logged_as_a_fallback(server):
    send(server, "quiet", prompt=DOCUMENTS[0])
    send(server, "quiet", prompt=f"Again: {DOCUMENTS[0]} Why?", prompt_logprobs=1)
    log = server.log.read_text()
    assert "text that repeats is reused without markers" in log
    assert "runs exactly" not in log
