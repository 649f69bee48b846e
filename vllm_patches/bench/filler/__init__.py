"""Text to put around the facts of the generated sets. It mentions no office and no code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_patches.bench import samples
from vllm_patches.bench.filler import chinese, english, french, german


@dataclass(frozen=True)
class Filler:
    """Paragraphs, as sentences. Lengths are estimated, so that every model gets the same documents."""

    paragraphs: Sequence[Sequence[str]]
    characters_per_token: float
    space: str = " "

    def tokens(self, sentences: Sequence[str]) -> float:
        return sum(len(sentence + self.space) for sentence in sentences) / self.characters_per_token


def _sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=\.) ", " ".join(paragraph.split()))


ENGLISH = Filler([*map(_sentences, [*english.TEXT.split("\n\n"), *samples.DOCUMENTS.values()])], 4.6)
GERMAN = Filler([*map(_sentences, german.TEXT.split("\n\n"))], 3.3)
FRENCH = Filler([*map(_sentences, french.TEXT.split("\n\n"))], 3.5)
CHINESE = Filler([re.findall(".+?。", "".join(one.split())) for one in chinese.TEXT.split("\n\n")], 0.8, "")
