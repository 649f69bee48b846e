"""The README's command, `VLLM_PATCHES_SPAN_CACHE=1 vllm serve MODEL`, with the plugin as the only way in."""

import json
import os
import random
import string

import httpx
import pytest

from tests.spans.characters import with_characters
from tests.spans.server import serve

DOCUMENTS = ["".join(random.Random(length).choices(string.ascii_letters, k=length)) for length in (150, 120)]
RECOMPUTED = "span_cache_recomputed_tokens_total"

# Runs first in every Python of the server, and notes the calls that lead to the import of the package.
WITNESS = """
import json, os, sys, traceback

class Witness:
    def find_spec(self, name, path=None, target=None):
        if name == "vllm_patches":
            with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
                print(json.dumps([frame.name for frame in traceback.extract_stack()]), file=file)

sys.meta_path.insert(0, Witness())
"""


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_characters(tiny("llama"), tmp_path_factory.mktemp("served") / "model")


@pytest.fixture
def witness(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


def check_that_only_the_plugin_imported_the_package(folder, engines):
    stacks = [json.loads(line) for line in (folder / "imports").read_text().splitlines()]
    assert sum({"spawn_main", "run_engine_core"} <= set(stack) for stack in stacks) == engines
    assert [stack for stack in stacks if "load_general_plugins" not in stack] == []


def ask(server, opening, documents, salt=None, headers=None):
    """How many tokens were reused, and the first token's top log-probabilities."""
    parts = [{"type": "text", "text": document, "cache_span": True} for document in documents]
    content = [{"type": "text", "text": opening}, *parts, {"type": "text", "text": "Which?"}]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "cache_salt": salt}
    body |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=120)
    answer = response.raise_for_status().json()
    top = [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0), top


def check_that_moved_documents_are_reused(server, headers=None):
    first, _ = ask(server, "Read.", DOCUMENTS, headers=headers)
    before = server.metric(RECOMPUTED)
    moved, warm = ask(server, "Now these.", DOCUMENTS[::-1], headers=headers)
    salted, cold = ask(server, "Now these.", DOCUMENTS[::-1], salt="another tenant", headers=headers)
    assert (first, salted) == (0, 0)
    assert moved == 270 - (server.metric(RECOMPUTED) - before) / 2 > 180
    assert warm == pytest.approx(cold, abs=1e-4)


def test_the_readmes_command_reuses_moved_documents(model, witness, tmp_path):
    with serve(model, tmp_path / "log", spawns=True, **witness) as server:
        check_that_only_the_plugin_imported_the_package(tmp_path, engines=1)
        check_that_moved_documents_are_reused(server)


def test_each_of_two_data_parallel_ranks_reuses_moved_documents(model, witness, tmp_path):
    with serve(model, tmp_path / "log", "--data-parallel-size=2", spawns=True, **witness) as server:
        check_that_only_the_plugin_imported_the_package(tmp_path, engines=2)
        for rank in "01":
            check_that_moved_documents_are_reused(server, {"X-data-parallel-rank": rank})
