"""`/v1/spans` and `vllm-patches spans` on a real server: two API servers in front of two data-parallel ranks
of a mixture of experts, which share each forward pass."""

import json
import random
import time

import httpx
import pytest

from tests.spans.server import SMALL_POOL, serve
from vllm_patches.cli import main

KEY = "the-servers-key"
WORDS = ["harbour", "stone", "lamp", "winter", "market", "river", "clock", "bridge", "salt", "garden"]


def prose(seed, words=60):
    return " ".join(random.Random(seed).choices(WORDS, k=words)).capitalize() + "."


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    arguments = [*SMALL_POOL, "--data-parallel-size=2", "--api-server-count=2", f"--api-key={KEY}"]
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(tiny("mixtral", chat=True), log, *arguments, VLLM_V1_SPANS_ROUTES="1") as running:
        yield running


@pytest.fixture
def http(server):
    # With a connection for each call, either API server may take it.
    headers = {"Authorization": f"Bearer {KEY}", "Connection": "close"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        yield client
        for span in listed(client):
            client.delete(f"/v1/spans/{span['id']}").raise_for_status()


@pytest.fixture
def spans(server, http, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["spans", *map(str, arguments), "--url", server.url, "--api-key", KEY])
        return status, *capsys.readouterr()

    return run


def store(http, *documents, **keys):
    return spans_in(http.post("/v1/spans", json={"documents": documents, **keys}))


def spans_in(answer):
    """With the time of last use as whether it is recent."""
    found = answer.raise_for_status().json()["data"]
    return [span | {"last_used": abs(span["last_used"] - time.time()) < 900} for span in found]


def listed(http, **options):
    return spans_in(http.get("/v1/spans", **options))


def cached_tokens(http, document, rank, salt=None):
    content = [{"type": "text", "text": document, "cache_span": True}, {"type": "text", "text": "Which?"}]
    messages = [{"role": "system", "content": str(random.random())}, {"role": "user", "content": content}]
    body = {"model": "model", "messages": messages, "max_tokens": 1, "cache_salt": salt}
    body["vllm_xargs"] = {"gap_length": 0}
    answer = http.post("/v1/chat/completions", json=body, headers={"X-data-parallel-rank": str(rank)})
    return (answer.raise_for_status().json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_loaded_document_is_the_one_that_a_chat_marks_on_every_rank(http):
    document = f"\n  {prose(1)}\r\nZwölf Boxkämpfer, 東京 🙂\n"
    (span,) = store(http, document)
    assert span == span | {"place": ["gpu"], "pinned": False, "hits": 0, "ranks": [0, 1], "last_used": True}
    # In the chat its last token merges with the line break that follows it.
    assert [cached_tokens(http, document, rank) for rank in (0, 1)] == [span["tokens"] - 1] * 2
    assert listed(http) == [span | {"hits": 2}]
    assert set(span) == {"id", "tokens", "place", "pinned", "hits", "ranks", "last_used", "name", "labels"}


def test_a_document_that_a_chat_stored_is_listed_with_its_rank_and_can_be_removed(http):
    assert cached_tokens(http, prose(2), rank=1) == 0
    (span,) = listed(http)
    assert span["ranks"] == [1]
    removed = http.delete(f"/v1/spans/{span['id']}").json()
    assert removed == {"id": span["id"], "deleted": True, "removed_from": ["gpu"], "left_in": [], "in_use": 0}
    assert http.delete(f"/v1/spans/{span['id']}").status_code == 404
    assert cached_tokens(http, prose(2), rank=1) == 0


def test_a_salts_documents_have_ids_of_their_own_and_are_listed_only_to_it(http):
    salt = "sél 1"
    (plain,), (salted,) = store(http, prose(3)), store(http, prose(3), cache_salt=salt)
    assert plain["id"] != salted["id"]
    assert (listed(http), listed(http, params={"cache_salt": "other"})) == ([plain], [])
    assert listed(http, params={"cache_salt": salt}) == [salted]
    assert listed(http, headers={"X-Cache-Salt": "s%C3%A9l%201"}) == [salted]
    http.delete(f"/v1/spans/{plain['id']}")
    assert cached_tokens(http, prose(3), 0, salt) == salted["tokens"]


def test_each_route_needs_the_key(server, http):
    (span,) = store(http, prose(4))
    url = f"{server.url}/v1/spans"
    answers = [
        httpx.get(url),
        httpx.post(url, json={"documents": ["a"]}),
        httpx.delete(f"{url}/{span['id']}"),
    ]
    assert ([answer.status_code for answer in answers], listed(http)) == ([401] * 3, [span])


def test_loading_moves_the_gauges_and_none_of_the_figures_of_requests(server, http):
    names = ("request_success_total", "prompt_tokens_total", "prefix_cache_queries_total")
    names += ("time_to_first_token_seconds_count", "iteration_tokens_total_count")
    before = [server.metric(name) for name in names]
    store(http, prose(5), prose(6), pin=True)
    for rank in "01":
        assert eventually(lambda rank=rank: server.metric("span_cache_pinned_spans", engine=rank) == 2)
    assert [server.metric(name) for name in names] == before


def test_pins_outlast_a_reset(server, http):
    (span,) = store(http, prose(7), pin=True)
    assert eventually(server.reset)
    assert listed(http) == [span | {"place": [], "ranks": []}]
    for rank in (0, 1):
        cached_tokens(http, prose(8), rank)
    assert eventually(lambda: span in listed(http))


def test_a_call_waits_while_the_engine_is_paused_and_is_undone_if_its_client_hangs_up(server, http):
    http.post("/pause").raise_for_status()
    try:
        with pytest.raises(httpx.ReadTimeout):
            http.post(
                "/v1/spans", json={"documents": [prose(9, 300), prose(10, 300)], "pin": True}, timeout=1
            )
    finally:
        time.sleep(0.5)
        http.post("/resume").raise_for_status()
    # These fit under the cap only if the others have gone.
    pinned = store(http, prose(11, 300), pin=True)
    assert [span for span in listed(http) if span["pinned"]] == pinned


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("{", "not valid JSON"),
        ('["secret"]', "must be an object"),
        ('{"documents": "secret"}', "documents must be a list"),
        ('{"documents": []}', "documents must be a list"),
        ('{"documents": ["secret", " "]}', "documents[1] must be"),
        ('{"documents": ["secret", [1, 2]]}', "documents[1] must be"),
        ('{"documents": ["secret \\ud83d"]}', "documents[0] must be"),
        ('{"documents": ["secret"], "pinned": true}', "'pinned' is no key"),
        ('{"documents": ["secret"], "pin": "false"}', "pin must be true or false"),
        ('{"documents": ["secret"], "names": ["a", "b"]}', "names must be a list with a text"),
        ('{"documents": ["secret"], "synced_from": [7]}', "synced_from must be a list with a text"),
        ('{"documents": ["secret"], "model": 7}', "model must be"),
        ('{"documents": ["secret"], "cache_salt": 7}', "cache_salt"),
        ('{"documents": ["secret"], "cache_salt": ""}', "cache_salt"),
        (json.dumps({"documents": ["secret"] * 1025}), "a call may have 1024"),
        (json.dumps({"documents": ["secret", "secret " * 760]}), "documents[1] has 760 tokens, too many"),
        (json.dumps({"documents": ["secret", "secret " * 99999]}), "documents[1] has 768 tokens or more"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_call_is_refused_whole_without_repeating_its_text(http, body, said):
    answer = http.post("/v1/spans", content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, listed(http)) == (400, [])
    assert said in answer.json()["error"]["message"]
    assert "secret" not in answer.text


def test_a_call_may_name_the_served_model_and_no_other(http):
    answer = http.post("/v1/spans", json={"documents": [prose(1)], "model": "other"})
    assert (answer.status_code, listed(http)) == (404, [])
    assert "'other'" in answer.json()["error"]["message"]
    assert store(http, prose(1), model="model") == listed(http)


@pytest.mark.parametrize("is_chunked", [False, True], ids=["stated length", "chunked"])
def test_a_body_over_the_limit_gets_a_413(http, is_chunked):
    chunks = [b" " * (1 << 20)] * 32 + [b"{}"]
    # The server closes any other connection with its answer, while this client is still sending.
    headers = {"Content-Type": "application/json", "Connection": "keep-alive"}
    answer = http.post("/v1/spans", content=iter(chunks) if is_chunked else b"".join(chunks), headers=headers)
    assert answer.status_code == 413
    assert "32 MiB" in answer.json()["error"]["message"]


def test_an_id_with_a_slash_is_an_unknown_id(http):
    answer = http.delete("/v1/spans/a%2Fb")
    assert (answer.status_code, "knows no span" in answer.text) == (404, True)


def test_the_command_adds_lists_and_removes(http, spans, tmp_path):
    (tmp_path / "one.txt").write_text(prose(12) + "\n")
    (tmp_path / "more.jsonl").write_text("".join(json.dumps({"text": prose(n)}) + "\n" for n in (13, 14)))
    status, table, said = spans("add", "--pin", tmp_path)
    assert (status, said) == (0, "vllm-patches spans: 3 of 3 documents were stored and pinned.\n")
    ids = {line.split("/")[-1]: line.split()[0] for line in table.splitlines()[1:]}
    assert ids["one.txt"] == store(http, prose(12))[0]["id"]
    rows = [line.split() for line in spans("list")[1].splitlines()[1:]]
    assert [(row[0], *row[2:5]) for row in rows] == [(one, "gpu", "yes", "0") for one in sorted(ids.values())]
    assert spans("list", "--cache-salt", "sél")[1].count("\n") == 1

    status, output, said = spans("remove", "span-0", ids["more.jsonl, line 2"])
    assert (status, output) == (1, f"{ids['more.jsonl, line 2']}: removed from gpu\n")
    assert ("knows no span span-0" in said, len(listed(http))) == (True, 2)


def test_the_command_names_a_document_that_is_too_long_and_stores_the_rest(http, spans, tmp_path):
    (file := tmp_path / "corpus.json").write_text(json.dumps([prose(15), prose(16, 900), prose(17)]))
    status, _, said = spans("add", file)
    assert (status, len(listed(http))) == (1, 2)
    assert f"not stored: {file}, item 2 has 768 tokens or more" in said


def test_at_the_cap_the_command_says_what_was_pinned_and_where_it_stopped(http, spans, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_patches.corpus.client._BATCH_DOCUMENTS", 2)
    (file := tmp_path / "corpus.json").write_text(json.dumps([prose(n, 250) for n in range(20, 25)]))
    status, _, said = spans("add", "--pin", file)
    assert (status, [span["pinned"] for span in listed(http)]) == (1, [True, True])
    assert f"2 of 5 documents were stored and pinned, and stay so. It stopped at {file}, item 3." in said
    assert said.endswith("None of them was stored or pinned. Remove some pins, or store without one.\n")


def test_the_command_says_when_the_pool_could_not_keep_all(spans, tmp_path):
    (file := tmp_path / "corpus.json").write_text(json.dumps([prose(n, 250) for n in range(30, 38)]))
    status, _, said = spans("add", file)
    assert (status, "of them have been evicted since" in said) == (0, True)


def names(http):
    return {span["name"].split("/")[-1]: span for span in listed(http)}


def test_sync_adds_replaces_and_removes_among_its_own_documents(http, spans, tmp_path):
    (folder := tmp_path / "manuals").mkdir()
    (tmp_path / "manuals-2").mkdir()
    for number, name in enumerate(["kept", "edited", "deleted", "moved", "also-added", "../manuals-2/other"]):
        (folder / name).write_text(prose(40 + number))
    assert spans("sync", "--pin", folder, tmp_path / "manuals-2")[0] == 0
    store(http, prose(44), names=["by hand"])
    before = names(http)
    (folder / "edited").write_text(prose(50))
    (folder / "new").write_text(prose(51))
    (folder / "moved").rename(folder / "renamed")
    for name in ("deleted", "also-added"):
        (folder / name).unlink()
    status, _, said = spans("sync", folder)
    assert (status, "3 of 3 new documents were stored, 4 removed and 1 unchanged." in said) == (0, True)
    after = names(http)
    assert set(after) == {"kept", "edited", "new", "renamed", "by hand", "other"}
    assert [name for name, span in after.items() if not span["pinned"]] == ["new"]
    assert after["renamed"]["id"] == before["moved"]["id"]
    assert after["edited"]["id"] != before["edited"]["id"]
    assert spans("sync", folder) == (
        0,
        "",
        "vllm-patches spans: 0 of 0 new documents were stored, 0 removed and 4 unchanged.\n",
    )
    assert spans("sync", tmp_path / "unmounted")[0] == 2
    assert {span["id"] for span in json.loads(spans("list", "--json")[1])} == {
        one["id"] for one in after.values()
    }


def test_sync_replaces_pins_although_old_and_new_do_not_fit_together(http, spans, tmp_path):
    for first in (60, 70):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(prose(first + n, 250)) for n in range(2)))
        assert spans("sync", "--pin", tmp_path)[0] == 0
    assert [span["pinned"] for span in listed(http)] == [True, True]
    assert store(http, prose(70, 250))[0]["pinned"]


def test_an_unpinned_document_stays_until_it_is_evicted(server, http, spans):
    (span,) = store(http, prose(80), pin=True)
    assert spans("unpin", span["id"], "span-0")[:2] == (1, f"{span['id']}: not pinned\n")
    assert listed(http) == [span | {"pinned": False}]
    assert eventually(lambda: server.metric("span_cache_pinned_spans") == 0)
