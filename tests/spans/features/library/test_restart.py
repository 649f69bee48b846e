"""Real servers on one folder: a restart, a replica, the preload and the admin's key."""

import json
import shutil
import sqlite3

import httpx
import pytest

from tests.spans.features.library.test_routes import eventually, prose
from tests.spans.offloading import span_files, tiering
from tests.spans.server import SMALL_POOL, serve

ADMIN, USER = ({"Authorization": f"Bearer {key}"} for key in ("the-admins-key", "the-users-key"))
SETTINGS = {"VLLM_V1_SPANS_ROUTES": "1", "VLLM_V1_SPANS_DISCOVER": "1"}
SETTINGS |= {"VLLM_V1_SPANS_ADMIN_KEY": "the-admins-key", "VLLM_API_KEY": "the-users-key"}
PINNED, ADDED, PRELOADED, REQUESTED = (prose(number, 100) for number in range(4))


def call(server, method, path="", **body):
    answer = httpx.request(
        method, f"{server.url}/v1/spans{path}", json=body or None, headers=ADMIN, timeout=120
    )
    return answer.raise_for_status().json()


def listed(server):
    return {(span["name"] or "").split("/")[-1]: span for span in call(server, "GET")["data"]}


def ids_on_disk(server):
    return [span["id"] for span in call(server, "GET")["data"] if "disk" in span["place"]]


def chat(server, lead, document, headers=USER, **marker):
    content = [{"type": "text", "text": document, **marker}, {"type": "text", "text": "Which?"}]
    body = {"messages": [{"role": "system", "content": lead}, {"role": "user", "content": content}]}
    body |= {"max_tokens": 1, "vllm_xargs": {"gap_length": 0}}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=120)


def cached_tokens(*arguments, **marker):
    return chat(*arguments, **marker).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def servers(tiny, folder):
    """The first has stored all and been killed. The other two started after it."""
    options = [*SMALL_POOL, f"--kv-transfer-config={json.dumps(tiering(folder / 'kv'))}"]
    (folder / "preloaded.txt").write_text(PRELOADED)
    model, preload = tiny("llama", chat=True), {"VLLM_V1_SPANS_PRELOAD": str(folder / "preloaded.txt")}
    with serve(model, folder / "first.log", *options, **SETTINGS, **preload) as first:
        at_once = listed(first)
        call(first, "POST", documents=[PINNED], names=["pinned"], pin=True)
        call(first, "POST", documents=[ADDED], names=["added"])
        chat(first, "First.", REQUESTED, cache_span=True).raise_for_status()
        assert eventually(lambda: ["disk" in span["place"] for span in listed(first).values()] == [True] * 4)
        before = listed(first)
    with serve(model, folder / "second.log", *options, **SETTINGS) as second:
        after = listed(second)
        with serve(model, folder / "replica.log", *options, **SETTINGS) as replica:
            yield at_once, before, after, second, replica


def test_a_server_is_ready_only_once_its_preload_is_stored(servers):
    assert [(name, span["place"][0]) for name, span in servers[0].items()] == [("preloaded.txt", "gpu")]


def test_after_a_restart_the_list_is_whole_pins_are_back_and_documents_hit_unmarked(servers):
    _, before, after, server, _ = servers
    kept = ("id", "tokens", "pinned", "last_used", "labels")
    assert {name: span | {key: before[name][key] for key in kept} for name, span in after.items()} == after
    assert {name: span["place"] for name, span in after.items()} == {
        "pinned": ["gpu", "ram", "disk"],
        **{name: ["disk"] for name in ("added", "preloaded.txt", "")},
    }
    for name, document in (("added", ADDED), ("preloaded.txt", PRELOADED)):
        assert cached_tokens(server, name, document) >= after[name]["tokens"] - 1
    assert server.metric("span_cache_misses_total") == 0


def test_the_catalogue_has_no_text_and_no_tokens_of_what_requests_stored(servers, folder):
    (file,) = folder.rglob("span-catalogue.sqlite3")
    assert b"harbour" not in file.read_bytes()
    rows = dict(sqlite3.connect(file).execute("SELECT id, tokens FROM documents"))
    assert [name for name, span in servers[1].items() if rows[span["id"]] is None] == [""]


def test_only_the_admins_key_opens_the_routes_and_it_opens_nothing_else(servers):
    *_, server, _ = servers
    url = f"{server.url}/v1/spans"
    span_id = servers[1]["pinned"]["id"]
    calls = [("GET", url), ("POST", url), ("DELETE", f"{url}/{span_id}"), ("DELETE", f"{url}/{span_id}/pin")]
    for headers, status in ((USER, 403), ({}, 401)):
        answers = [httpx.request(*one, json={"documents": ["a"]}, headers=headers) for one in calls]
        assert [answer.status_code for answer in answers] == [status] * 4
    assert httpx.get(f"{server.url}/v1/spans", headers={"x-api-key": "the-admins-key"}).status_code == 200
    assert chat(server, "Hello.", "Hello.", ADMIN).status_code == 401
    assert "the-admins-key" not in server.log.read_text()


def test_replicas_follow_each_others_pins_and_removals(servers, folder):
    *_, one, other = servers
    num_files, document = len(span_files(folder)), prose(9, 100)
    (span,) = call(one, "POST", documents=[document], names=["new"], pin=True)["data"]
    assert eventually(lambda: other.metric("span_cache_pinned_spans") == 2)
    assert cached_tokens(other, "Unmarked.", document) >= span["tokens"] - 1
    call(other, "DELETE", f"/{span['id']}/pin")
    assert not listed(one)["new"]["pinned"]
    assert call(one, "DELETE", f"/{span['id']}")["removed_from"] == ["gpu", "ram", "disk"]
    assert span["id"] not in [each["id"] for each in call(other, "GET")["data"]]
    assert eventually(lambda: len(span_files(folder)) == num_files)
    assert cached_tokens(other, "Marked.", document, cache_span=True) < 16
    # That stores it again, and its files are written after the response.
    assert eventually(lambda: span["id"] in ids_on_disk(other))


def test_a_document_that_this_engine_has_never_seen_is_removed_from_the_folder(servers, folder):
    _, before, _, server, _ = servers
    files = set(span_files(folder))
    assert call(server, "DELETE", f"/{before['']['id']}")["removed_from"] == ["disk"]
    assert len(files - set(span_files(folder))) >= before[""]["tokens"] // 16


def test_nothing_is_said_to_be_on_disk_once_the_folder_has_been_emptied(servers, folder):
    *_, server, _ = servers
    shutil.rmtree(folder / "kv")
    assert {place for span in call(server, "GET")["data"] for place in span["place"]} == {"gpu", "ram"}
    call(server, "POST", documents=[ADDED], names=["again"])
    assert eventually(lambda: "disk" in listed(server)["again"]["place"])
