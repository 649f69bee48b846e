"""What `spans add` reads, and what the command says of servers that have no library."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc

import pytest

from tests.cli.mock_server import listen
from vllm_patches.cli import main

FIRST, SECOND = "The café in Zürich\nopens at 9.", "東京 \u2028 is far."
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in (FIRST, SECOND))


@pytest.fixture
def add(capsys):
    """Returns the exit status, the texts that a server was sent, and standard error."""

    def run(*paths, tokens=90):
        sent = []

        def answer(path, headers, body):
            sent.extend(text.strip() for text in body["documents"])
            span = {"id": "span-0", "tokens": tokens, "place": ["gpu"], "pinned": True, "hits": 0}
            return 200, {"data": [span] * len(body["documents"])}

        with listen(answer) as url:
            status = main(["spans", "--url", url, "add", "--pin", *map(str, paths)])
        return status, sent, capsys.readouterr().err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_the_same_documents_however_it_was_saved(add, tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(FIRST + "\n", encoding, newline=newline)
    (tmp_path / "b.jsonl").write_text(LINES + "\n", encoding, newline=newline)
    assert add(tmp_path / "a.txt", tmp_path / "b.jsonl")[:2] == (0, [FIRST, FIRST, SECOND])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("saved by Notepad.jsonl.txt", LINES),
        ("a.JSON", json.dumps([FIRST, {"page_content": SECOND}], indent=2)),
        ("a.json", json.dumps({"documents": [FIRST, SECOND], "pin": False})),
        ("a.ndjson", f"{json.dumps(FIRST)}\n{json.dumps({'contents': SECOND})}"),
        ("a.jsonl", LINES.replace('"id"', '"version"')),
        ("a.jsonl", json.dumps({"question": "?", "ctxs": [{"title": "t", "text": FIRST}, SECOND]})),
    ],
)
def test_records_are_read_under_the_names_that_other_tools_use(add, tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert add(tmp_path / name)[:2] == (0, [FIRST, SECOND])


def test_a_document_too_short_to_splice_draws_a_notice(add, tmp_path):
    (tmp_path / "a.txt").write_text("Yes.")
    assert ["too short" in add(tmp_path / "a.txt", tokens=count)[2] for count in (15, 16)] == [True, False]


def test_a_folder_is_read_in_order_and_what_is_left_out_is_said_unless_it_is_litter(add, tmp_path):
    files = {"b/deep.md": b"second", "a": b"first", "c.jsonl": b'{"text": null}\n{"text": "third"}'}
    files |= {"d.pdf": b"%PDF-1.7 text", "e.png": b"\x89PNG\r\n\x1a\n\0\0\0\r", "f.txt": b" \n"}
    files |= {".git/config": b"[core]", ".DS_Store": b"\0\0", "a~": b"old", "Desktop.ini": b"[x]"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    status, sent, said = add(tmp_path)
    assert (status, sent) == (0, ["first", "second", "third"])
    assert [line.split("/")[-1] for line in said.splitlines()[:-1]] == [
        "c.jsonl, line 1 is empty",
        "d.pdf is not text",
        "e.png is not text",
        "f.txt is empty",
        "loop is not a plain file",
    ]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.pdf", b"%PDF-1.7", "it is a PDF"),
        ("a.jsonl", b'{"text": "one"}\n{"text": "tw', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": "one"}\n{"body": "two"}', 'the keys found are "body"'),
        ("a.jsonl", b'{"text": 7}', 'line 1: "text" must be text'),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: the text has half of a surrogate pair"),
        ("a.json", b"[1]", "item 1 must be a text"),
        ("absent", None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_before_anything_is_sent(add, tmp_path, name, content, said):
    (tmp_path / "good.txt").write_text("fine")
    if content:
        (tmp_path / name).write_bytes(content)
    status, sent, error = add(tmp_path / "good.txt", tmp_path / name)
    assert (status, sent) == (2, [])
    assert f"{name}: " in error
    assert said in error


def test_a_terminal_gets_a_progress_bar(add, tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps([f"document {n}" for n in range(128)]))
    assert "\r" not in add(tmp_path)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert f"\r[{'#' * 15}{' ' * 15}] 64/128 documents" in add(tmp_path)[2]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((404, {"detail": "Not Found"}), "VLLM_V1_SPANS_ROUTES=1"),
        ((401, {"error": "Unauthorized"}), "Pass --api-key"),
        ((501, {"error": {"message": "The engine stores no spans (mamba)."}}), "no spans (mamba).\n"),
        ((200, {"data": [{"id": "model"}]}), "did not answer as the span cache does"),
    ],
)
def test_a_server_that_has_no_library_is_explained(capsys, answer, said):
    with listen(lambda *request: answer) as url:
        assert main(["spans", "list", "--url", url]) == 1
    assert said in capsys.readouterr().err


SPAN = {"id": "span-0", "tokens": 9, "place": ["gpu"], "pinned": True, "hits": 0}
MIB = 1 << 20


def library(path, headers, body):
    if "unknown" in path:
        return 404, {"error": {"message": "The engine knows no span with this id."}}
    spans = [SPAN] * len(body["documents"]) if body else [SPAN | {"id": "span\n\x1b[2J"}]
    return 200, {"data": spans, "removed_from": ["gpu"], "left_in": [], "in_use": 0}


@pytest.mark.parametrize(
    ("arguments", "num_lines"),
    [
        (["add", "--pin", "."], 5),
        (["add", "absent\n\x1b[2J"], 1),
        (["list"], 2),
        (["remove", "known\n\x1b[2J", "unknown\n\x1b[2J"], 2),
    ],
    ids=["add", "unreadable", "list", "remove"],
)
def test_names_and_ids_are_printed_escaped(capsys, tmp_path, monkeypatch, arguments, num_lines):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "café\n\x1b[2J\udcff.txt").write_text("Yes.")
    (tmp_path / "empty\n\x1b[2J.txt").touch()
    with listen(library) as url:
        main(["spans", "--url", url, *arguments])
    printed = "".join(capsys.readouterr())
    assert (printed.count("\n"), "\x1b" in printed) == (num_lines, False)
    assert r"\n\x1b[2J" in printed


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["list", "--cache-salt", "s\udce9l"], 2, "--cache-salt is not UTF-8"),
        (["add", __file__, "--cache-salt", "s\udce9l"], 2, "--cache-salt is not UTF-8"),
        (["remove", "span-\udcff"], 2, r"the id span-\udcff is not UTF-8"),
        (["remove", "a/b"], 1, "'a/b' is not a span's id"),
        (["remove", ""], 1, "'' is not a span's id"),
    ],
    ids=["list's salt", "add's salt", "id", "slash", "empty"],
)
def test_a_malformed_salt_or_id_is_named_and_not_sent(capsys, arguments, status, said):
    paths = []
    with listen(lambda path, *rest: paths.append(path) or (404, {"detail": "Not Found"})) as url:
        assert (main(["spans", "--url", url, *arguments]), paths) == (status, [])
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("before", ["", '{"text": "one"}\n'], ids=["JSON", "JSON Lines"])
def test_json_that_is_nested_too_deeply_is_named(add, tmp_path, before):
    (tmp_path / "a.json").write_text(before + "[" * 100_000 + "]" * 100_000)
    status, sent, said = add(tmp_path / "a.json")
    assert (status, sent) == (2, [])
    assert "nested too deeply" in said


@pytest.mark.parametrize(
    ("name", "start", "size", "said"),
    [
        ("a.txt", "", 17, "over 16 MiB, the limit for a text document"),
        ("a.json", '[\n"', 129, "over 128 MiB, the limit for a JSON file"),
        ("a.jsonl", '{"text": "', 17, "line 1 is over 16 MiB"),
        ("a.jsonl", '{"text": "one"}\n{"text": "', 17, "line 2 is over 16 MiB"),
    ],
    ids=["text", "JSON", "first line", "later line"],
)
def test_what_is_too_large_to_hold_is_refused_with_the_limit(add, tmp_path, name, start, size, said):
    with (tmp_path / name).open("w") as file:
        file.write(start + "word " * 2000)
        file.truncate(size * MIB)
    status, sent, error = add(tmp_path / name)
    assert (status, len(sent)) == (2, 0)
    assert said in error


def test_a_document_too_large_for_a_call_is_not_sent_and_the_rest_are(add, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([FIRST, "a" * 33 * MIB, SECOND]))
    status, sent, said = add(tmp_path / "a.json")
    assert (status, len(sent)) == (1, 2)
    assert "item 2 is over the 32 MiB" in said


def piped(path, content):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
    return path


@pytest.mark.parametrize("is_pipe", [False, True], ids=["file", "pipe"])
def test_json_lines_are_streamed(capsys, tmp_path, monkeypatch, is_pipe):
    # The mock states no length, so this much is reserved for each of its answers.
    monkeypatch.setattr("vllm_patches.cli.connection._LARGEST_BODY", 4096)
    content, file = (json.dumps({"text": "word " * 20_000}) + "\n").encode() * 200, tmp_path / "a.jsonl"
    piped(file, content) if is_pipe else file.write_bytes(content)
    with listen(library) as url:
        tracemalloc.start()
        try:
            status = main(["spans", "--url", url, "add", "--pin", str(file)])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (status, "200 of 200 documents" in capsys.readouterr().err) == (0, True)
    assert peak < len(content) / 4


def test_a_pipe_is_read_once_and_stores_nothing_if_its_end_is_damaged(add, tmp_path):
    assert add(piped(tmp_path / "good", LINES.encode()))[:2] == (0, [FIRST, SECOND])
    status, sent, said = add(piped(tmp_path / "damaged", LINES.encode() * 200 + b"\xe9"))
    assert (status, sent) == (2, [])
    assert "line 401 is not UTF-8" in said


def test_the_url_is_required(capsys):
    assert main(["spans", "list"]) == 2
    assert "--url is required" in capsys.readouterr().err


def test_files_can_be_left_out_and_a_records_key_can_be_named(add, tmp_path):
    files = {
        "a.jsonl": '{"body": "one", "text": "not this"}',
        "package.json": '{"name": "x"}',
        "drafts/b.md": "two",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    status, sent, said = add(tmp_path, "--text-key=body")
    assert (status, sent, "--exclude" in said) == (2, [], True)
    assert add(tmp_path, "--text-key=body", "--exclude=package.json")[:2] == (0, ["one", "two"])
    assert add(tmp_path, "--text-key=body", "--exclude=*.json", "--exclude=drafts/")[:2] == (0, ["one"])
    assert add(tmp_path, "--exclude=")[0] == 2


@pytest.mark.parametrize(
    ("suffix", "content", "said"),
    [
        ("CSV", b"a,b\n1,2\n", "is stored whole"),
        ("md", b"\xef\xbb\xbfone", "begins with a byte-order mark"),
        ("md", b"one\r\ntwo", "has Windows or old Mac line ends"),
    ],
)
def test_files_that_a_request_may_not_match_draw_one_notice(add, tmp_path, suffix, content, said):
    for name in "ab":
        (tmp_path / f"{name}.{suffix}").write_bytes(content)
    (tmp_path / "c.jsonl").write_bytes(b'\xef\xbb\xbf"one"\r\n"two"\r\n')
    status, _, error = add(tmp_path)
    assert (status, error.count("\n")) == (0, 2)
    assert f"a.{suffix} (like 1 more) {said}" in error


def test_the_admin_key_is_sent_before_the_inference_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "inference")
    monkeypatch.setenv("VLLM_V1_SPANS_ADMIN_KEY", "admin")
    sent = []
    with listen(
        lambda path, headers, body: sent.append(headers["Authorization"]) or (200, {"data": []})
    ) as url:
        assert (main(["spans", "list", "--url", url]), sent) == (0, ["Bearer admin"])
        done = subprocess.run(
            [sys.executable, "-m", "vllm_patches", "spans", "list", "--url", url], capture_output=True
        )
    assert (done.returncode, b"WARNING" in done.stderr) == (0, False)
