"""Benchmark data under the keys that other tools and data sets use."""

import json

import pytest

from vllm_patches import cli
from vllm_patches.bench import data

QUESTION, DOCUMENTS = "When?", ["It opened in 1969.", "It is granite."]


def write(tmp_path, record):
    file = tmp_path / "data.jsonl"
    file.write_text(json.dumps(record) + "\n")
    return file


@pytest.mark.parametrize(
    "record",
    [
        {"question": QUESTION, "contexts": DOCUMENTS, "answer": "1969"},
        {"question": QUESTION, "ctxs": [{"id": 1, "text": text} for text in DOCUMENTS], "answers": ["1969"]},
        {"user_input": QUESTION, "retrieved_contexts": DOCUMENTS, "response": "1970", "reference": "1969"},
        {
            "user_input": QUESTION,
            "retrieved_contexts": None,
            "reference_contexts": DOCUMENTS,
            "reference": 1969,
        },
        {"question": QUESTION, "contexts": DOCUMENTS, "answer": "1970", "ground_truth": "1969"},
        {"query": QUESTION, "documents": [{"page_content": text} for text in DOCUMENTS], "answers": [1969]},
        {"question": QUESTION, "documents": DOCUMENTS, "answers": {"text": ["1969"], "answer_start": [13]}},
    ],
    ids=lambda record: " ".join(record),
)
def test_other_tools_keys_give_the_same_example(tmp_path, record):
    assert data.load(write(tmp_path, record), 4, 100) == [data.Example(QUESTION, tuple(DOCUMENTS), ("1969",))]


@pytest.mark.parametrize(
    ("given", "answers"),
    [
        (0, ("0",)),
        (1969.0, ("1969",)),
        ([2.5, "two"], ("2.5", "two")),
        (float("nan"), ()),
        (None, ()),
        (["", None, " 2.0 "], ("2.0",)),
    ],
)
def test_a_number_is_an_answer_and_a_blank_is_none(tmp_path, given, answers):
    record = {"question": QUESTION, "documents": DOCUMENTS, "answers": given}
    assert data.load(write(tmp_path, record), 4, 100)[0].answers == answers


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"prompt": QUESTION, "documents": DOCUMENTS}, 'the keys found are "prompt", "documents"'),
        ({"question": QUESTION, "passages": DOCUMENTS}, 'the keys found are "question", "passages"'),
        ({"question": QUESTION, "ctxs": [{"id": 1, "body": "x"}]}, 'the keys found are "id", "body"'),
        ({"data": [{"question": QUESTION}]}, 'the keys found are "question"'),
        ({"data": [{"paragraphs": [{"context": "", "qas": [{}]}]}]}, '"context" must be text'),
        ({"question": QUESTION, "contexts": [""]}, 'line 1: "contexts" must be a list of texts'),
        ({"question": QUESTION, "contexts": DOCUMENTS, "reference": True}, '"reference" must be a text'),
    ],
)
def test_the_command_says_what_it_found_in_a_record_that_it_cannot_read(tmp_path, capsys, record, said):
    arguments = ["--data", str(write(tmp_path, record)), "--output", str(tmp_path / "out")]
    assert cli.main(["bench", "--model", "any", *arguments]) == 2
    assert said in capsys.readouterr().err
