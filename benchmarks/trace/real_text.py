"""Real prose and real questions, from a SQuAD file, in the shapes of a trace's requests."""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.trace.prompts import Part, Template
from tests.spans.helpers import Case
from vllm_patches.bench.filler import ENGLISH


class RealText:
    """A passage is a paragraph, cut or filled up with others' sentences. Other parts are unrelated prose."""

    def __init__(self, path: Path, template: Template, seed: int) -> None:
        self._template, self._seed = template, seed
        articles = json.loads(path.read_text())["data"]
        self._paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        random.Random(seed).shuffle(self._paragraphs)
        self._sentences = [
            one for paragraph in self._paragraphs for one in re.split(r"(?<=\.) ", paragraph["context"])
        ]
        self._numbers: dict[int, int] = {}

    def text(self, part: Part) -> list[int]:
        generator = random.Random(f"{self._seed} {part.id}")
        is_passage = part.kind in ("passage", "web")
        sentences = self._sentences if is_passage else [one for some in ENGLISH.paragraphs for one in some]
        opening = [self._paragraph(part)["context"]] if is_passage else []
        text = " ".join([*opening, *generator.choices(sentences, k=part.length // 8 + 1)])
        return self._template.encode(text)[: part.length]

    def ask(self, passage: Part, seed: object) -> tuple[list[int], list[int]]:
        """A question about the passage, and its answer."""
        asked = random.Random(f"{self._seed} {seed}").choice(self._paragraph(passage)["qas"])
        return self._template.encode(asked["question"]), self._template.encode(asked["answers"][0]["text"])

    def request(self, parts: Sequence[Part]) -> Case:
        """Its question is about one of its passages, and so is not of the trace's length."""
        passages = [part for part in parts if part.kind == "passage"] or [parts[-1]]
        question, _ = self.ask(random.Random(parts[-1].id).choice(passages), parts[-1].id)
        return self._template.of_trace(
            parts, lambda one: question if one.kind == "question" else self.text(one)
        )

    def _paragraph(self, part: Part) -> dict:
        return self._paragraphs[self._numbers.setdefault(part.id, len(self._numbers)) % len(self._paragraphs)]
