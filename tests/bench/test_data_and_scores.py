"""`vllm-patches bench`: its data and its arithmetic."""

import json
import math

import numpy as np
import pytest

from vllm_patches import cli
from vllm_patches.bench import data, scores

RECORDS = [
    {"question": "Où est le phare ?", "documents": ["Le phare\u2028est ici.", "灯台"], "answers": ["ici"]},
    {"question": "Who?", "documents": ["Nobody."]},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PARAGRAPHS = [
    {"context": f"Paragraph {n}.", "qas": [{"question": f"Question {n}?", "answers": [{"text": str(n)}]}]}
    for n in range(6)
]
SQUAD = {"version": "1.1", "data": [{"paragraphs": PARAGRAPHS}]}


def load(tmp_path, content):
    file = tmp_path / "data"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.load(file, documents=4, limit=100)


@pytest.mark.parametrize("text", [LINES, json.dumps(SQUAD), json.dumps(SQUAD, indent=1)], ids=len)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "CR", "blank lines", "no last newline"],
)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, text, save):
    assert load(tmp_path, save(text)) == load(tmp_path, text)


def test_json_lines_keep_their_documents_and_squad_gains_others(tmp_path):
    assert [list(example.documents) for example in load(tmp_path, LINES)] == [r["documents"] for r in RECORDS]
    for number, example in enumerate(load(tmp_path, json.dumps(SQUAD))):
        assert len(set(example.documents)) == 4
        assert f"Paragraph {number}." in example.documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + "\n{oops\n", "line 4 is not valid JSON"),
        (LINES + '{"question": "Why?"}', 'line 3: "documents"'),
        (LINES + '{"question": "Why?", "documents": "text"}', 'line 3: "documents"'),
        ('{"documents": ["text"]}', 'line 1: "question"'),
        (LINES + "3", "line 3 must be an object"),
        (LINES.encode() + b"\xe9\n", "line 3 is not UTF-8"),
        ('{\n"data": [\n oops', "line 3 is not valid JSON"),
        ('{"data": [{"paragraphs": [{"qas": [{}]}]}]}', r"data\[0\].paragraphs\[0\] lacks .*context"),
        ("", "no questions"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (LINES + "[" * 100_000 + "0" + "]" * 100_000 + " ", "line 3: its JSON is nested too deeply"),
        ('{"question": "?", "documents": ["a"], "answers": ' + "[" * 600 + "]" * 600 + "}", "too deeply"),
        ("1" * 5000, "too many digits"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    with pytest.raises(data.BenchError, match=message):
        load(tmp_path, content)


def test_the_data_is_never_overwritten(tmp_path, capsys):
    file = tmp_path / "span-bench.json"
    file.write_text(LINES)
    assert cli.main(["bench", "--model", "any", "--data", str(file), "--output", str(tmp_path)]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_scores():
    assert scores.kl(np.log([0.5, 0.5]), np.log([0.9, 0.1])) == pytest.approx(math.log(5 / 3))
    assert scores.f1("It is the Pink granite.", ["slate", "pink granite"]) == pytest.approx(2 / 3)
    assert scores.estimate([3], per=[2]) == (1.5, None, None)
    mean, low, high = scores.estimate([0, 1] * 50)
    assert (mean, low, high) == pytest.approx((0.5, 0.4, 0.6), abs=0.015)


@pytest.mark.parametrize(
    ("answer", "references", "wrong", "expected"),
    [
        ("It is built of Pink  Granite.", ["slate", "the pink granite"], [], True),
        ("granite, pink", ["pink granite"], [], False),
        ("**7014**.", ["7014"], ["3155"], True),
        ("70145", ["7014"], [], False),
        ("7014 or 3155", ["7014"], ["3155"], False),
        ("答案是灯台。", ["灯台"], [], True),
        ("B", ["A"], [], False),
        ("", ["A"], [], False),
        (" A.", ["A"], [], True),
    ],
)
def test_an_answer_is_right_if_it_contains_a_reference_and_no_wrong_one(answer, references, wrong, expected):
    assert scores.is_right(answer, references, wrong) is expected
