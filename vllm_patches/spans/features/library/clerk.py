"""The library's work on the disk: the register, and documents' files. It all runs in one thread."""

import time
from collections import deque
from collections.abc import Container, Sequence
from typing import Any

from vllm_patches.spans.engine.backing import Files, Removal
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.features.library.catalogue import Entry
from vllm_patches.spans.features.library.register import Addition, Label, Listed, Register, Use
from vllm_patches.spans.planning.keys import Document

Description = dict[str, Any]
# A document that is stored nowhere keeps its row this long, as its files may be on their way.
GRACE_SECONDS = 3600
_SWEPT_AT_ONCE = 256


class Clerk:
    """`used` is filled by the engine's thread. `in_engine` has the ids that the engine remembers."""

    def __init__(self, files: Files | None, used: deque[Entry], in_engine: Container[str]) -> None:
        self._files, self._used, self._in_engine = files, used, in_engine
        self.register = Register(files.home if files else None)
        self._swept_to, self._num_to_sweep = "", 0

    def enter_uses(self) -> None:
        entries = dict.fromkeys(self._used.popleft() for _ in range(len(self._used)))
        # Without a folder, the engine knows all that there is to know of what requests have stored.
        if entries and self._files:
            self.register.used(list(map(self._use, entries)))
            self._num_to_sweep += 2 * len(entries)

    def sweep(self) -> None:
        """It looks at two rows for each that was written, and so keeps up with them."""
        if self._num_to_sweep >= _SWEPT_AT_ONCE:
            self._num_to_sweep -= _SWEPT_AT_ONCE
            before = time.time() - GRACE_SECONDS
            self._swept_to = self.register.sweep(self._swept_to, _SWEPT_AT_ONCE, before, self._is_stored)

    def add(
        self,
        entries: Sequence[Entry],
        labels: Sequence[Label],
        shown: Sequence[Description],
        pin: bool,
        teach: bool,
    ) -> list[Description]:
        self._num_to_sweep += 2 * len(entries)
        additions = [
            Addition(self._use(one), one.text, label) for one, label in zip(entries, labels, strict=True)
        ]
        self.register.added(additions, pin, teach)
        rows = {row.id: row for row in self.register.find([one.id for one in entries], self._model)}
        return [self._describe(one, rows.get(one["id"])) for one in shown]

    def page(self, salt: str | None, after: str, own: dict[str, Any], count: int) -> dict[str, object]:
        """Adds what the register knows to a page of the engine's `own`."""
        self.enter_uses()
        rows = self.register.page(salt, after, own["last"], count, self._model)
        last = min(filter(None, [own["last"], rows[-1].id if len(rows) == count else ""]), default="")
        by_id, shown = {row.id: row for row in rows}, {one["id"]: one for one in own["data"]}
        ids = sorted(one for one in by_id.keys() | shown.keys() if not last or one <= last)
        found = (self._describe(shown.get(one) or _unseen(by_id[one]), by_id.get(one)) for one in ids)
        return {"data": [one for one in found if one["place"] or one["pinned"]], "last": last}

    def remove(
        self, span_id: str, when: float, document: Document | None, own: Description | None
    ) -> Description | None:
        """`own` is what the engine has done about it, if it knew the document."""
        self.enter_uses()
        # Files first, which makes room for the register on a full disk.
        removed_from, left_in = self.remove_files(span_id, document, forget=False)
        if not self.register.removed(span_id, when, is_known_here=own is not None):
            return None
        if not left_in:
            self.register.forget_copies(span_id)
        own = own or {"removed_from": [], "left_in": [], "in_use": 0}
        more = {"removed_from": removed_from, "left_in": left_in}
        return own | {
            key: list(dict.fromkeys([*own[key], *(tier.value for tier in more[key])])) for key in more
        }

    def remove_files(self, span_id: str, document: Document | None, forget: bool = True) -> Removal:
        """Under any weights. The first may stay, for another document that begins alike."""
        if not (files := self._files):
            return Removal([], [])
        doomed: dict[bytes, None] = {}
        for keys in [*self.register.copies_of(span_id), *([files.keys_of(document)] if document else [])]:
            others = filter(files.has_files, self.register.others_that_begin_with(keys[0], span_id))
            kept = {key for other in others for key in other}
            doomed |= dict.fromkeys(key for key in keys if key not in kept)
        removal = files.remove_files(list(doomed))
        if forget and not removal.left_in:
            self.register.forget_copies(span_id)
        return removal

    @property
    def _model(self) -> bytes:
        return self._files.model if self._files else b""

    def _use(self, entry: Entry) -> Use:
        model, keys = self._model, self._files.keys_of(entry.document) if self._files else []
        # If the weights have changed meanwhile, the next use enters the keys.
        keys = keys if model == self._model else []
        return Use(entry.id, entry.salt, entry.length, entry.last_used, model, keys)

    def _is_stored(self, span_id: str, copies: list[list[bytes]]) -> bool:
        return span_id in self._in_engine or bool(self._files and any(map(self._files.has_files, copies)))

    def _describe(self, shown: Description, row: Listed | None) -> Description:
        is_on_disk = bool(row and row.keys and self._files and self._files.has_files(row.keys))
        labels = row.labels if row else []
        return shown | {
            "place": shown["place"] + [Tier.DISK.value] * is_on_disk,
            "last_used": int(max(shown["last_used"], row.last_used if row else 0)),
            "name": next((label.name for label in reversed(labels) if label.name), None),
            "labels": [label._asdict() for label in labels],
        }


def _unseen(row: Listed) -> Description:
    return {"id": row.id, "tokens": row.length, "place": [], "pinned": False, "hits": 0, "last_used": 0}
