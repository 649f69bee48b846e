"""What `spans add` reads, and what the command says of servers that have no library."""

import json
import sys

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


def test_the_url_is_required(capsys):
    assert main(["spans", "list"]) == 2
    assert "--url is required" in capsys.readouterr().err
