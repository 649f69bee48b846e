"""Removing a document from the pool and from RAM, with the blocks that requests made of it."""

import itertools
from collections.abc import Callable

from vllm_patches.spans.engine.backing import Removal
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.features.library.catalogue import Entry
from vllm_patches.spans.features.library.updater import CatalogueUpdater
from vllm_patches.spans.planning.keys import Document


class Removals:
    """A request that has begun needs its documents to the end, and goes on making blocks of them. So their
    removal is `pending` until the requests that were using them at the time have ended."""

    def __init__(self, updater: CatalogueUpdater, planner: Planner) -> None:
        self._updater, self._catalogue = updater, updater.catalogue
        self._sources, self._states = planner.sources, planner.states
        self.pending: dict[Entry, list[RequestState]] = {}
        self.on_finished: Callable[[Entry], None] = lambda entry: None

    def place(self, entry: Entry) -> list[str]:
        beyond = self._sources.backing.where(entry.document)
        return _names([Tier.POOL, *beyond] if entry.block_ids else beyond)

    def remove(self, entry: Entry) -> dict[str, object]:
        self.call_off(entry)
        users = self._users(entry)
        # Without a user, the lease is that of a copy from RAM, which would put the blocks back as it ends.
        is_pending = bool(users) or entry.document.key in self._sources.leased
        removed_from, unreached = Removal([], []) if is_pending else self._drop(entry)
        left_in = list(dict.fromkeys([*self.place(entry), *_names(unreached)]))
        if is_pending:
            self.pending[entry] = users
            entry.num_holds += 1
        elif not entry.num_holds and not unreached:
            self._catalogue.forget(entry)
        return {"removed_from": _names(removed_from), "left_in": left_in, "in_use": len(users)}

    def call_off(self, entry: Entry) -> None:
        if self.pending.pop(entry, None) is not None:
            entry.num_holds -= 1

    def finish_those_due(self) -> None:
        for entry, users in list(self.pending.items()):
            if any(self._states.get(state.request.request_id) is state for state in users):
                continue
            if entry.document.key not in self._sources.leased:
                self.call_off(entry)
                unreached = self._drop(entry).left_in
                self.on_finished(entry)
                if not entry.num_holds and not unreached:
                    self._catalogue.forget(entry)
            elif self._users(entry):
                # A later request has stored it again.
                self.call_off(entry)

    def _users(self, entry: Entry) -> list[RequestState]:
        key = entry.document.key
        return [
            state
            for state in self._states.values()
            if any(document.key == key for document in state.plan.documents.values())
        ]

    def _drop(self, entry: Entry) -> Removal:
        document, cached = entry.document, self._updater.cached
        num_common = self._num_common_blocks(document)
        beyond = self._sources.backing.remove(document, num_common)
        num_blocks = cached.drop_hashes(document.own_hashes[num_common:])
        num_blocks += cached.drop_blocks(self._updater.derived.take(document.key))
        self._catalogue.refresh_without_counting(entry)
        return Removal([Tier.POOL] * bool(num_blocks) + beyond.removed_from, beyond.left_in)

    def _num_common_blocks(self, document: Document) -> int:
        """Its first blocks stay if they are also those of another document that is stored or in use."""
        others = itertools.chain(
            (entry.document for entry in self._catalogue.entries.values() if entry.block_ids),
            (source.document for source in self._sources.leased.values()),
        )
        own, first = document.own_hashes, len(document.hashes) - len(document.own_hashes)
        alike = (one for one in others if one.hashes[first : first + 1] == own[:1])
        # Each hash covers those before it, so those in common are the first.
        return max(
            (len(set(own).intersection(one.hashes)) for one in alike if one.key != document.key), default=0
        )


def _names(tiers: list[Tier]) -> list[str]:
    return [tier.value for tier in tiers]
