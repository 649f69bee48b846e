"""Which documents the engine has stored, and which of them are whole in the pool.

vLLM evicts a block by handing it out again, and tells nobody. So the catalogue is told of every block that is
handed out, and looks again at the documents that had one.
"""

import bisect
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from vllm_patches.spans.hooks.engine.cached_blocks import CachedBlocks
from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.planning.keys import Document


def span_id(owner: bytes, text: Sequence[int]) -> str:
    """`owner` stands for the salt and the adapter's name. Without the salt, the text tells nothing of the id.

    Unlike a Document's key, the id outlasts a change of weights, and does not name a file on disk.
    """
    return "span-" + sha256(b"%d " % len(owner) + owner + array("i", text).tobytes()).hexdigest()[:32]


@dataclass(eq=False)
class Entry:
    """
    block_ids: empty unless the document is whole in the pool.
    num_holds: by pins, preloads and removals, which need the entry wherever the document is.
    length: its tokens, without the anchor's.
    """

    id: str
    salt: str | None
    document: Document
    length: int
    hits: int = 0
    last_used: float = 0.0
    is_taught: bool = False
    block_ids: list[int] = field(default_factory=list)
    num_holds: int = 0

    @property
    def text(self) -> Sequence[int]:
        return self.document.tokens[-self.length :]


class Catalogue:
    """The pool bounds the entries that are in it. Of the others, which may be in another tier or have left
    blocks behind, the latest `max_absent_tokens` are remembered."""

    def __init__(self, cached: CachedBlocks, counts: Counter[str], max_absent_tokens: int) -> None:
        self._cached, self._counts, self._max_absent_tokens = cached, counts, max_absent_tokens
        self.entries: dict[str, Entry] = {}
        self.by_key: dict[bytes, Entry] = {}
        # In order, so that a page of a listing costs no more than its length.
        self._ids_by_salt: dict[str | None, list[str]] = {}
        # Documents that begin alike share their first blocks.
        self.by_block: dict[int, list[Entry]] = {}
        self._absent: OrderedDict[Entry, int] = OrderedDict()
        self._num_absent_tokens = 0
        self._to_check: dict[Entry, None] = {}

    @property
    def num_in_pool(self) -> int:
        return len(self.entries) - len(self._absent)

    def note(self, entry_id: str, salt: str | None, document: Document, length: int) -> Entry:
        entry = self.entries.get(entry_id)
        if entry is None:
            entry = self.entries[entry_id] = Entry(entry_id, salt, document, length)
            bisect.insort(self._ids_by_salt.setdefault(salt, []), entry_id)
            self._set_blocks(entry, [])
        elif entry.document.key != document.key:
            # The weights or the adapter have changed, so nothing will find the old blocks again.
            del self.by_key[entry.document.key]
            entry.document = document
            self._set_blocks(entry, [])
        self.by_key[document.key] = entry
        self.may_have_arrived(entry)
        return entry

    def page(self, salt: str | None, after: str, count: int) -> list[Entry]:
        """The salt's next entries, in the order of their ids."""
        ids = self._ids_by_salt.get(salt, [])
        first = bisect.bisect_right(ids, after)
        return [self.entries[one] for one in ids[first : first + count]]

    def may_have_arrived(self, entry: Entry) -> None:
        if not entry.block_ids:
            self._to_check[entry] = None

    def handed_out(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.block_id in self.by_block:
                self._to_check.update(dict.fromkeys(self.by_block[block.block_id]))

    def refresh_without_counting(self, entry: Entry) -> None:
        """For a document whose blocks were dropped on purpose, which is no eviction."""
        self._set_blocks(entry, self._cached.find(entry.document.own_hashes))

    def refresh(self) -> None:
        if not self._to_check:
            return
        for entry in self._to_check:
            # A hash can have two blocks, so the loss of one need not be an eviction.
            found = self._cached.find(entry.document.own_hashes)
            if entry.block_ids and not found:
                self._counts["evictions"] += 1
            self._set_blocks(entry, found)
        self._to_check.clear()
        for _ in range(len(self._absent)):
            if self._num_absent_tokens <= self._max_absent_tokens:
                break
            oldest = next(iter(self._absent))
            if oldest.num_holds:
                self._absent.move_to_end(oldest)
            else:
                self.forget(oldest)

    def pool_was_emptied(self) -> None:
        for entry in self.entries.values():
            if entry.block_ids:
                self._set_blocks(entry, [])

    def forget(self, entry: Entry) -> None:
        self._set_blocks(entry, [])
        self._num_absent_tokens -= self._absent.pop(entry)
        self._to_check.pop(entry, None)
        del self.entries[entry.id], self.by_key[entry.document.key]
        ids = self._ids_by_salt[entry.salt]
        del ids[bisect.bisect_left(ids, entry.id)]
        if not ids:
            del self._ids_by_salt[entry.salt]

    def _set_blocks(self, entry: Entry, block_ids: list[int]) -> None:
        for block_id in entry.block_ids:
            self.by_block[block_id].remove(entry)
            if not self.by_block[block_id]:
                del self.by_block[block_id]
        entry.block_ids = block_ids
        for block_id in block_ids:
            self.by_block.setdefault(block_id, []).append(entry)
        self._num_absent_tokens -= self._absent.pop(entry, 0)
        if not block_ids:
            self._absent[entry] = len(entry.document.tokens)
            self._num_absent_tokens += len(entry.document.tokens)
