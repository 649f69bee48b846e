"""Rows of text in aligned columns."""

import textwrap
from collections.abc import Sequence

_GAP = "  "
_NARROWEST_TEXT = 40


def table(rows: Sequence[Sequence[str]], width: int | None = None, widths: Sequence[int] = ()) -> str:
    """With `width`, the last column is wrapped to fit. `widths` fixes those of the other columns."""
    widths = widths or [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    lines = []
    for *cells, text in rows:
        start = "".join(cell.ljust(room) + _GAP for cell, room in zip(cells, widths, strict=True))
        if width is not None:
            room = max(width - len(start), _NARROWEST_TEXT)
            wrapped = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
            text = ("\n" + " " * len(start)).join(wrapped)
        lines.append((start + text).rstrip())
    return "\n".join(lines)
