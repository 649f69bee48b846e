"""Reading a request log as people save it."""

import json

import pytest

from vllm_patches.cli import main
from vllm_patches.traffic import log

MESSAGES = [{"role": "user", "content": "Zürich \u2028 東京"}]
BODIES = [{"messages": MESSAGES}, {"prompt": "a"}, {"input": "a"}, {"messages": MESSAGES, "system": "a"}]


def read(file):
    skipped = log.Skipped()
    return list(log.read(file, skipped)), skipped


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_log_is_the_same_requests_however_it_was_saved(tmp_path, encoding, newline, is_batch):
    pairs = list(zip(log.PATHS, BODIES, strict=True))
    records = [{"custom_id": "1", "url": path, "body": body} if is_batch else body for path, body in pairs]
    text = "".join(f" {json.dumps(one, ensure_ascii=False)} \n\n" for one in records)
    (tmp_path / "log").write_text(text, encoding, newline=newline)
    lines, skipped = read(tmp_path / "log")
    assert ([line[1:] for line in lines], [line.number for line in lines], list(skipped)) == (
        pairs,
        [1, 3, 5, 7],
        [],
    )


def test_lines_that_cannot_be_used_are_named_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_LINE_SIZE", 1 << 20)
    texts = ['{"prompt": "cut', "[1]", '{"text": "a"}', '{"url": "/v1/embeddings", "body": {"input": "a"}}']
    texts += [json.dumps({"prompt": "a" * (3 << 20)}), '{"prompt": "a"}', *["{"] * 7]
    (tmp_path / "log").write_text("\n".join(texts))
    lines, skipped = read(tmp_path / "log")
    assert ([line.number for line in lines], list(skipped.counts.values())) == ([6], [8, 1, 1, 1, 1])
    assert next(iter(skipped)) == "Left out, since it is not valid JSON: line 1, 7, 8, 9, 10 and 3 more"


@pytest.mark.parametrize(
    "command", [["estimate", "--model=none"], ["replay", "--url=127.0.0.1:9"]], ids=["estimate", "replay"]
)
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (b"", "it has no request"),
        (b'[\n{"prompt":\n"a"}]', "one JSON body on each line"),
        (b"\xe9\xe9", "is not UTF-8"),
    ],
)
def test_a_file_that_is_no_log_is_refused_at_once(tmp_path, capsys, command, content, said):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    assert main([*command, str(tmp_path / "log")]) == 2
    assert said in capsys.readouterr().err
