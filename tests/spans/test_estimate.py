"""`vllm-patches estimate`, as a user runs it, on a model's folder that has no weights."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.spans.characters import with_characters
from tests.spans.test_serving_patches import letters

DOCUMENTS = [letters(number, 400) + ".\n" for number in range(8)]


@pytest.fixture(scope="module")
def estimate(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimate")
    model = with_characters(tiny("llama"), folder / "model")
    Path(model, "model.safetensors").unlink()

    def run(bodies, *arguments):
        (folder / "log.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in bodies))
        command = [
            sys.executable,
            "-m",
            "vllm_patches",
            "estimate",
            folder / "log.jsonl",
            "--model",
            model,
            *arguments,
        ]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def body(number, documents, api="chat", **marker):
    kind = "input_text" if api == "responses" else "text"
    content = [{"type": kind, "text": one, **marker} for one in documents]
    messages = [
        {"role": "user", "content": [*content, {"type": kind, "text": f"Which is it, number {number}?"}]}
    ]
    return (
        {"input": messages}
        if api == "responses"
        else {"messages": messages} | ({"stop_sequences": ["x"]} if api == "anthropic" else {})
    )


def test_moved_documents_pay_in_every_api_and_what_cannot_be_used_is_named(estimate):
    rng, apis = random.Random(0), ("chat", "responses", "anthropic")
    bodies = [body(n, rng.sample(DOCUMENTS, 4), apis[n % 3], cache_span=True) for n in range(90)]
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}
    bodies += [
        {"messages": [{"role": "user", "content": [image]}]},
        {"messages": 7},
        {"prompt": "a" * 20000},
        {"prompt": "abc"},
    ]
    report = json.loads(estimate(bodies, "--json", "--pool-tokens=20,000"))
    stock, marked, discovered = report["computed_tokens"].values()
    assert (report["requests"], [one["lines"] for one in report["skipped"]]) == (91, [[91], [92], [93]])
    assert report["prompt_tokens"] > stock > 2 * discovered > 2 * marked > 2 * 8 * 400
    assert (report["best"], "AUTO_MIN_TOKENS" in report["command"]) == ("marked", False)
    assert report["dearer"]["marked"]["worst"][0][1] < 10
    small, *_, large = (one["computed_tokens"]["stock"] for one in report["curve"])
    assert small > stock > large


def test_a_timestamp_in_each_document_is_pointed_out(estimate):
    bodies = [
        body(n, [f"{one[:200]} at 12:{n:02} {one[200:]}" for one in DOCUMENTS[n % 4 :: 4]]) for n in range(12)
    ]
    text = " ".join(estimate(bodies).split())
    assert "16 spans" in text
    assert "Line 1 has '2:00 " in text


def test_a_log_with_nothing_to_reuse_is_told_so(estimate):
    text = estimate([body(n, [letters(f"{n} {m}", 400) for m in range(3)]) for n in range(20)])
    assert text.endswith("The span cache would not pay on this traffic. Leave it off.\n")
