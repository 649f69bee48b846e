"""The patches of the server, on two real ones: all off, and all on together with the span cache."""

import json
import random
import re
import string
from types import SimpleNamespace

import httpx
import pytest

from tests.spans.characters import with_characters
from tests.spans.models.lora.test_lora import train
from tests.spans.server import serve
from vllm_patches.patches import BUILT_IN, api_key_routes

PATCHES = BUILT_IN[4:]
KEY, SERVICE = "the-key", {"VLLM_PORT": "tcp://127.0.0.1:8000"}
TEMPLATE = (
    "<s>{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System first.') }}{% endif %}"
    "{% if not loop.first and m.role == loop.previtem.role %}{{ raise_exception('Alternate.') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
)
ARGUMENTS = [f"--api-key={KEY}", "--data-parallel-size=2", "--api-server-count=1", "--reasoning-parser=qwen3"]
ARGUMENTS += [
    '--structured-outputs-config={"enable_in_reasoning": true}',
    "--enable-lora",
    "--max-lora-rank=8",
]
ARGUMENTS += ["--max-model-len=2048", "--kv-cache-memory-bytes=16777216", "--max-num-seqs=16"]


def letters(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_characters(
        tiny("qwen3"), tmp_path_factory.mktemp("served") / "model", TEMPLATE, ["<think>", "</think>"]
    )


@pytest.fixture(scope="module", params=[False, True], ids=["off", "on"])
def server(request, model, tmp_path_factory):
    is_on, log = request.param, tmp_path_factory.mktemp("server") / "log"
    variables = {patch.toggle: str(int(is_on)) for patch in PATCHES} | (SERVICE if is_on else {})
    variables |= {"VLLM_PATCHES_SPAN_CACHE": str(int(is_on)), "VLLM_PATCHES_STRICT": "1"}
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} | ({"VLLM_V1_SPANS_ROUTES": "1"} if is_on else {})
    with (
        serve(model, log, *ARGUMENTS, spawns=is_on, **variables) as running,
        httpx.Client(base_url=running.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120) as http,
    ):
        yield SimpleNamespace(is_on=is_on, url=running.url, http=http, log=log, metric=running.metric)


def chat(server, *messages, headers=None, **keys):
    body = {"model": "model", "messages": [{"role": role, "content": content} for role, content in messages]}
    body |= {"max_tokens": 1, "temperature": 0, "return_token_ids": True, **keys}
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def cached_tokens(answer):
    return answer.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("user A, assistant B, system C, user D", "system C, user A, assistant B, user D"),
        ("user A, user B", "user A\n\nB"),
        ("system A, user B, system C, user D", "system A\n\nC, user B\n\nD"),
    ],
)
def test_strict_roles(server, sent, meant):
    refused, taken = (chat(server, *(one.split(" ") for one in text.split(", "))) for text in (sent, meant))
    assert (refused.status_code, taken.status_code) == (200 if server.is_on else 400, 200)
    assert not server.is_on or refused.json()["prompt_token_ids"] == taken.json()["prompt_token_ids"]


def test_spans_are_reused_in_messages_that_were_moved_and_joined(server):
    first, second = ({"type": "text", "text": letters(n, 300), "cache_span": True} for n in range(2))
    rank = {"X-data-parallel-rank": "0"}
    chat(server, ("user", [first, second, {"type": "text", "text": "Which is it?"}]), headers=rank)
    answer = chat(
        server,
        ("user", [second]),
        ("system", "Be brief."),
        ("user", [first]),
        ("user", "Why so?"),
        headers=rank,
    )
    assert cached_tokens(answer) > 400 if server.is_on else answer.status_code == 400


def test_api_key_header(server):
    def status(key):
        body = {"model": "model", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello."}]}
        return httpx.post(f"{server.url}/v1/messages", json=body, headers={"x-api-key": key}).status_code

    assert (status(KEY), status("another")) == (200 if server.is_on else 401, 401)


def test_api_key_routes(server):
    """FastAPI's schema is the server's own table, but for the routes of that schema and the mounted one."""
    table = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in table.items() for method in methods]
    routes += [("get", path) for path in ("/openapi.json", "/docs", "/redoc", "/metrics", "/no-such-route")]
    if not server.is_on:
        # Others would pause or reset the server.
        routes = [("post", "/invocations"), ("post", "/tokenize"), ("post", "/v1/completions")]
    answers = {
        one: httpx.request(one[0], server.url + re.sub(r"{.*?}", "x", one[1]), json={}) for one in routes
    }
    found = {path for (_, path), answer in answers.items() if answer.status_code != 401}
    if server.is_on:
        assert len(routes) > 30
        assert {"/health", "/metrics"} <= found <= set(api_key_routes.OPEN_ROUTES.default)
        assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
    else:
        assert found == {"/invocations", "/tokenize"}


def test_service_links(server, model, tmp_path):
    if server.is_on:
        assert "VLLM_PORT is a service's address" in server.log.read_text()
    else:
        variables = SERVICE | {"VLLM_PATCHES_SERVICE_LINKS": "0"}
        with pytest.raises(RuntimeError, match="did not start"), serve(model, tmp_path / "log", **variables):
            pass
        assert "appears to be a URI" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("way", ["in place", "unloaded"])
def test_lora_reload(server, model, tmp_path, way):
    def load(seed=None):
        if seed is not None:
            train(model, tmp_path, seed)
        if way == "unloaded":
            server.http.post("/v1/unload_lora_adapter", json={"lora_name": way})
        body = {"lora_name": way, "lora_path": str(tmp_path), "load_inplace": way == "in place"}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()

    def ask(salt=None):
        keys = {"model": way, "cache_salt": salt, "logprobs": True, "top_logprobs": 5}
        answer = chat(server, ("user", letters(way, 200)), headers={"X-data-parallel-rank": "0"}, **keys)
        top = answer.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return cached_tokens(answer), [one["logprob"] for one in top]

    load(0)
    ask()
    load(1)
    (num_cached, reloaded), (_, fresh) = ask(), ask("nothing is cached")
    assert (num_cached == 0, reloaded == pytest.approx(fresh, abs=1e-4)) == (server.is_on, server.is_on)
    # The same files again keep their KV.
    load()
    assert ask()[0] > 190


def thinking(server, **keys):
    grammar = {"choice": ["I say END last.</think>42 END more"]}
    answer = chat(
        server, ("user", "Hello."), max_tokens=60, structured_outputs=grammar, **keys
    ).raise_for_status()
    if not keys.get("stream"):
        return answer.json()["choices"][0]["message"]
    chunks = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    return {
        key: "".join(one.get(key) or "" for one in deltas) for key in {key for one in deltas for key in one}
    }


@pytest.mark.parametrize("stream", [False, True])
def test_stop_after_reasoning(server, stream):
    message = thinking(server, stop=["END", ">4"], stream=stream)
    expected = ("I say END last.", "42 ") if server.is_on else ("I say ", "")
    assert (message["reasoning"], message.get("content") or "") == expected


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_content(server, stream):
    message = thinking(server, stream=stream)
    assert message["reasoning"] == "I say END last."
    assert message.get("reasoning_content") == ("I say END last." if server.is_on else None)
    assert not thinking(server, stream=stream, include_reasoning=False).get("reasoning_content")


def test_rank_affinity(server):
    missed = 0
    for conversation in range(4):
        messages = [("user", letters(f"conversation {conversation}", 300))]
        for turn in range(4):
            missed += bool(cached_tokens(chat(server, *messages)) < 250 and turn)
            messages += [("assistant", "Yes."), ("user", "And then?")]
    assert missed == 0 if server.is_on else missed >= 3
