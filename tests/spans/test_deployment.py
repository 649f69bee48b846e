"""The Kubernetes manifest's command line, on two real servers that share a folder behind `vllm-router`."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import anthropic
import httpx
import kubernetes_validate
import openai
import pytest
import yaml

from tests.spans.characters import with_characters
from tests.spans.features.library.test_routes import eventually
from tests.spans.offloading import span_files
from tests.spans.replicas import router
from tests.spans.server import serve
from tests.spans.test_serving_patches import letters
from vllm_patches.cli import main

MANIFEST = list(
    yaml.safe_load_all((Path(__file__).parents[2] / "examples/deployment/kubernetes.yaml").read_text())
)
(CONTAINER,) = MANIFEST[1]["spec"]["template"]["spec"]["containers"]
KEY, FIGURES = "api-key", ("reused", "recomputed", "stored")


def test_the_manifest_fits_the_schema():
    assert [kubernetes_validate.validate(one, "1.33", strict=True) for one in MANIFEST] == ["1.33"] * 3
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(MANIFEST[2] | {"spec": {"prots": []}}, "1.33", strict=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def servers(tiny, folder):
    """With a tiny model, little memory, and every conversation spliced. A secret's value is its key."""
    model = with_characters(tiny("llama"), folder / "model")
    arguments = [
        one.replace("/mnt/kv", str(folder / "kv")).replace("=64", "=0.05") for one in CONTAINER["args"][1:]
    ]
    arguments += ["--max-model-len=2048", "--kv-cache-memory-bytes=33554432"]
    variables = {
        one["name"]: one.get("value") or one["valueFrom"]["secretKeyRef"]["key"] for one in CONTAINER["env"]
    }
    variables |= {"VLLM_V1_SPANS_ROLLOUT": "1", "VLLM_V1_SPANS_AUDIT": "0", "VLLM_V1_SPANS_DEBUG": "1"}
    with (
        serve(model, folder / "first.log", *arguments, spawns=True, **variables) as first,
        serve(model, folder / "second.log", *arguments, **variables) as second,
    ):
        yield first, second


def parts(lead, *seeds, kind="text"):
    documents = [{"type": kind, "text": letters(seed, 300), "cache_span": True} for seed in seeds]
    return [{"type": kind, "text": lead}, *documents, {"type": kind, "text": "Which of them?"}]


def chat(url, content, stream=False, **keys):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    keys |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = client.chat.completions.create(
        model="model", messages=[{"role": "user", "content": content}], max_tokens=2, **keys
    )
    return (list(answer)[-1] if stream else answer).usage.prompt_tokens_details.span_cache


def completions(url, content, stream):
    client, lead = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY), len(content[0]["text"])
    keys = {
        "extra_body": {"vllm_xargs": {"span_starts": [lead, lead + 300], "cross_span_starts": [lead + 600]}}
    }
    keys |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = client.completions.create(
        model="model", prompt="".join(one["text"] for one in content), max_tokens=2, **keys
    )
    return (list(answer)[-1] if stream else answer).usage.prompt_tokens_details.span_cache


def responses(url, content, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    message = {"role": "user", "content": [one | {"type": "input_text"} for one in content]}
    answer = client.responses.create(model="model", input=[message], max_output_tokens=2, stream=stream)
    return (list(answer)[-1].response if stream else answer).usage.input_tokens_details.span_cache


def messages(url, content, stream):
    client = anthropic.Anthropic(base_url=url, auth_token=KEY)
    answer = client.messages.create(
        model="model", max_tokens=2, messages=[{"role": "user", "content": content}], stream=stream
    )
    return (next(one for one in answer if one.type == "message_delta") if stream else answer).usage.span_cache


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, completions, responses, messages])
def test_each_response_says_what_happened_and_the_figures_add_up_to_the_metrics(servers, ask, stream):
    server, seeds = servers[0], [f"{ask.__name__} {stream} {n}" for n in range(2)]

    def metrics():
        return Counter({name: server.metric(f"span_cache_{name}_tokens_total") for name in FIGURES})

    before, moved = metrics(), parts("Now these:", *seeds[::-1])
    cold, warm, again = (
        ask(server.url, content, stream) for content in (parts("Read:", *seeds), moved, moved)
    )
    assert [(one["approximate"], one["reason"]) for one in (cold, warm, again)] == [(True, None)] * 3
    assert (cold["reused"], cold["stored"] >= 600, warm["reused"] > 400, warm["stored"]) == (0, True, True, 0)
    total = Counter({name: sum(one[name] for one in (cold, warm, again)) for name in FIGURES})
    assert eventually(lambda: metrics() - before == total)


def test_a_request_that_ran_exactly_says_why(servers):
    url, nothing = servers[0].url, {"approximate": False} | dict.fromkeys(FIGURES, 0)
    assert chat(url, "Hello.") == nothing | {"reason": "no_spans"}
    assert chat(url, [{"type": "text", "text": "Hello.", "cache_span": True}]) == nothing | {
        "reason": "spans_too_short"
    }
    assert chat(url, parts("Two answers:", 1, 2), n=2)["approximate"]


def test_the_debug_line_names_each_span_and_doctor_shows_the_settings(servers, capsys):
    server = servers[0]
    for lead in ("One:", "Two:"):
        chat(server.url, parts(lead, "debug", "other"))
    listed = httpx.get(f"{server.url}/v1/spans", headers={"Authorization": "Bearer admin-key"}).json()["data"]
    log = server.log.read_text()
    assert any(f"{span['id']} miss" in log and f"{span['id']} hit" in log for span in listed)
    assert main(["doctor", "--quick", "--json", "--url", server.url, "--api-key", KEY]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [check["name"] for check in report["checks"]] == ["reuse", "gap policy", "chat"]
    assert {"policy=QueryAware", "VLLM_V1_SPANS_ROLLOUT=1.0"} <= set(report["settings"])
    assert "admin-key" not in httpx.get(f"{server.url}/metrics").text
    assert server.metric("span_cache_active") == 1


def test_replay_shows_the_answers_that_differ_beside_those_of_two_exact_runs(servers, tmp_path, capsys):
    bodies = [
        {"model": "gpt", "messages": [{"role": "user", "content": parts(f"Lead {n}:", "a", "b")}]}
        for n in range(3)
    ]
    bodies += [
        bodies[0] | {"system": "Be brief.", "stream": True},
        {"input": "Hello."},
        {"prompt": "a" * 5000},
    ]
    (file := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    command = ["replay", str(file), "--url", servers[0].url, "--api-key", KEY, "--max-tokens=8"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["requests"], report["approximate"], report["ran_exactly"]) == (5, 4, {"no_spans": 1})
    assert [one["lines"] for one in report["skipped"]] == [[6]]
    # Random weights attend to everything, so splicing changes their answers.
    assert (len(report["answers_that_differ"]) > 0, report["exact_runs_that_differ"]) == (True, 0)
    assert main(command) == 0
    assert f"Line {report['answers_that_differ'][0]['line']}, with spans" in capsys.readouterr().out


def test_behind_the_router_a_document_hits_on_the_other_replica_and_outlasts_the_one_that_stored_it(
    servers, folder
):
    def requests():
        return [server.metric("span_cache_side_requests_total") for server in servers]

    def store(url, seed):
        num_files = len(span_files(folder))
        assert chat(url, parts("Store:", seed, f"{seed} too"))["stored"] >= 600
        assert eventually(lambda: len(span_files(folder)) >= num_files + 38)

    with router(servers, folder / "router.log", "--policy=round_robin", f"--api-key={KEY}") as url:
        before = requests()
        store(url, "routed")
        found = chat(url, parts("Moved:", "routed too", "routed"))
        assert (found["stored"] < 16, found["reused"] > 400) == (True, True)
        assert eventually(lambda: requests() == [count + 1 for count in before])
        store(servers[0].url, "last")
        os.killpg(servers[0].process.pid, signal.SIGKILL)
        for lead in ("After:", "And after:"):
            found = chat(url, parts(lead, "last too", "last"))
            assert (found["stored"] < 16, found["reused"] > 400) == (True, True)
