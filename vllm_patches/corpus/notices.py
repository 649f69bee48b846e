"""Files whose stored text is likely to differ from what an application sends, and so never to hit."""

import codecs
from collections.abc import Iterator
from pathlib import Path

_TABLE = (
    "is stored whole, as one document, so a request that sends single rows will not hit it. "
    "To store rows, give them as JSON Lines, worded as the application sends them."
)
_MARK = (
    "begins with a byte-order mark, which is left out. A request that sends the mark will not hit it: "
    "read the file as utf-8-sig, or save it without the mark."
)
_LINE_ENDS = (
    "has Windows or old Mac line ends, which are stored as plain line feeds. A request that keeps the "
    "carriage returns will not hit it: read the file as text, or save it with line feeds."
)


class Notices:
    """One for each cause, however many files have it."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[Path, int]] = {}

    def look_at(self, file: Path) -> None:
        """For a file that is one document."""
        with file.open("rb") as opened:
            start = opened.read(1 << 16)
        causes = {
            _TABLE: file.suffix.lower() in (".csv", ".tsv"),
            _MARK: start.startswith(codecs.BOM_UTF8),
            _LINE_ENDS: b"\r" in start.strip(),
        }
        for cause in filter(causes.get, causes):
            first, count = self._found.get(cause, (file, 0))
            self._found[cause] = first, count + 1

    def __iter__(self) -> Iterator[str]:
        for cause, (first, count) in self._found.items():
            yield f"{first}{f' (like {count - 1} more)' * (count > 1)} {cause}"
