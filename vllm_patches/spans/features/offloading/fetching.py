"""Sources beyond the pool: saved once they are computed, and loaded instead of being computed again.

    UNASKED --> LOOKING --> FOUND --> LOADING --> DONE       DONE: what it still lacks is computed
                   '-------------------------------^

A request waits in vLLM's queue while a slow tier brings its spans into RAM, and holds neither blocks nor a
place in the batch. It then starts as usual, and the copies from RAM run beside its first step.
"""

import functools
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.backing import Backing, Removal
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.source import Fetch, Source, Tier, first_own_block
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.engine.tenants import Tenant
from vllm_patches.spans.features.offloading.stored_keys import Origin, stored_keys
from vllm_patches.spans.features.offloading.tier_protocols import Query, Tiers
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.settings import TRANSIENT_SALT

# A span is computed if the tiers have not answered for this long. Steps count too, since one can take long.
MAX_WAIT_SECONDS, MAX_WAIT_STEPS = 5.0, 100


@dataclass(eq=False)
class _Search:
    """It outlives the leases of a waiting request, which last for one step."""

    query: Query
    was_answered: bool = False
    # The time and the step from which it has been without an answer.
    unanswered_since: tuple[float, int] | None = None


class Offloading(Backing):
    """`model` is the fingerprint of the weights and their settings. `request_ids` are the live requests'."""

    def __init__(
        self, tiers: Tiers, pool: Pool, sources: Sources, request_ids: Container[str], model: bytes
    ) -> None:
        self._tiers, self._pool, self._sources, self._request_ids = tiers, pool, sources, request_ids
        self.model, self.files = model, self if tiers.folders else None
        self.home = next((folder.path for folder in tiers.folders if folder.is_writable), None)
        self._searches: dict[bytes, _Search] = {}
        # The keys that each request has asked for, and those of requests that have ended.
        self._asked_by: dict[str, set[bytes]] = {}
        self._unowned: set[bytes] = set()
        # Each has a lease of its own, so that its blocks stay although its request is aborted or preempted.
        self.loads: dict[Source, Query] = {}
        self._step = 0
        self._has_warned_of_waiting = False

    def where(self, document: Document) -> list[Tier]:
        return self._tiers.holding(self._keys(document))

    def remove(self, document: Document, num_kept_blocks: int = 0) -> Removal:
        return self._tiers.remove(self._keys(document), num_kept_blocks)

    def keys_of(self, document: Document) -> list[bytes]:
        return self._tiers.file_keys(self._keys(document))

    def has_files(self, keys: Sequence[bytes]) -> bool:
        return any(folder.has(keys) for folder in self._tiers.folders)

    def remove_files(self, keys: Sequence[bytes]) -> Removal:
        removed, left = zip(*(folder.remove(keys) for folder in self._tiers.folders), strict=True)
        return Removal([Tier.DISK] * any(removed), [Tier.DISK] * any(left))

    def save(self, document: Document) -> None:
        tenant = document.tenant
        if isinstance(tenant, Tenant) and not tenant.cache_salt.startswith(TRANSIENT_SALT):
            self._tiers.save(self._keys(document), document.hashes[first_own_block(document) :])

    def look_up(self, sources: Iterable[Source], request_id: str = "") -> bool:
        should_wait = False
        for source in dict.fromkeys(sources):
            if source.ready or source.fetch in (Fetch.LOADING, Fetch.DONE):
                continue
            key = source.document.key
            if key not in self._searches:
                self._searches[key] = _Search(self._tiers.query(self._keys(source.document)))
            search = self._searches[key]
            self._asked_by.setdefault(request_id, set()).add(key)
            self._ask(source, search)
            # Only for the first answer. In a small RAM tier, a request's spans could push each other out.
            should_wait |= not search.was_answered
        return should_wait

    def allocated(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if source.fetch is Fetch.FOUND and (search := self._searches.get(source.document.key)):
                # Again, since the search for another span may have pushed this one out of RAM.
                self._ask(source, search)
            elif source.ready:
                self._sources.offer_once(source)

    def end_step(self) -> None:
        self._step += 1
        # A request that waits for room can have thousands of searches, which must cost a step nothing.
        ended = {request_id for request_id in self._asked_by if request_id not in self._request_ids}
        for request_id in ended:
            self._unowned.update(self._asked_by.pop(request_id))
        leased = self._sources.leased
        for key in self._unowned | (self._searches.keys() & leased.keys()):
            search, source = self._searches.get(key), leased.get(key)
            if search and source and not source.ready:
                continue
            self._unowned.discard(key)
            if search and (source or not any(key in keys for keys in self._asked_by.values())):
                self._searches.pop(key).query.close()

    def give_up_unwanted_loads(self) -> None:
        """Those whose source nobody else has leased."""
        for source in [source for source in self.loads if source.leases == 1]:
            self._end_load(source, 0, False)

    def give_up_all(self) -> None:
        """For when the weights change. No request may have a lease."""
        for source in list(self.loads):
            self._end_load(source, 0, False)
        while self._searches:
            self._searches.popitem()[1].query.close()

    def _ask(self, source: Source, search: _Search) -> None:
        num_present = source.num_computed_tokens // self._pool.block_size - source.first_block
        num_blocks = search.query.match(num_present)
        if num_blocks is None and not self._has_waited_too_long(search):
            source.fetch = Fetch.LOOKING
            return
        search.was_answered = True
        if num_blocks is not None:
            search.unanswered_since = None
        if (
            num_blocks is None
            or num_blocks <= num_present
            or not self._sources.can_go_on_from(source, num_blocks)
        ):
            source.fetch = Fetch.DONE
        elif any(one.num_missing_blocks for one in source.with_anchor()):
            source.fetch = Fetch.FOUND
        else:
            source.fetch = Fetch.LOADING
            self.loads[self._sources.lease(source.document)] = self._searches.pop(source.document.key).query
            on_end = functools.partial(self._end_load, source, num_blocks)
            source.tier = search.query.load(source.tables, on_end)

    def _end_load(self, source: Source, num_blocks: int, succeeded: bool) -> None:
        self.loads.pop(source).close()
        source.fetch = Fetch.DONE
        if succeeded:
            end = (source.first_block + num_blocks) * self._pool.block_size
            # That offers it to the tiers again, which is how a folder hears of a use from RAM.
            self._sources.advance(source, min(end, len(source.document.tokens)))
        if not source.ready:
            source.tier = Tier.POOL
        self._sources.release(source)

    def _has_waited_too_long(self, search: _Search) -> bool:
        since, step = search.unanswered_since = search.unanswered_since or (time.monotonic(), self._step)
        if time.monotonic() - since < MAX_WAIT_SECONDS or self._step - step < MAX_WAIT_STEPS:
            return False
        if not self._has_warned_of_waiting:
            self._has_warned_of_waiting = True
            logger.warning(
                "span_cache: a span is computed again, since vLLM's offloading has not delivered it within "
                "%g seconds; later ones are only counted as misses",
                MAX_WAIT_SECONDS,
            )
        return True

    def _keys(self, document: Document) -> list[bytes]:
        tenant = document.tenant
        if not isinstance(tenant, Tenant):
            raise TypeError("span_cache: only a document of a named tenant has stored keys")
        origin = Origin(
            self.model,
            tenant.cache_salt,
            tenant.adapter_name,
            tenant.adapter_files.digest() if tenant.adapter_files else b"",
            self._pool.block_size,
            self._pool.drafting.num_hash_lookahead_tokens,
        )
        return stored_keys(origin, document.tokens, first_own_block(document))
