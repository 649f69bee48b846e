"""The engine's side of `/v1/spans`. Several API servers can share an engine, so all state is here.

Storing takes three messages, so that every data-parallel rank accepts a call or none does:

    begin   checks the documents, and reserves their pins
    load    answers when all have been stored
    end     keeps the call's pins, or undoes them
"""

import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.admission import Admission
from vllm_patches.spans.engine.events import Events
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.fallbacks import Fallback
from vllm_patches.spans.features.library.calls import Refusal
from vllm_patches.spans.features.library.catalogue import Entry, span_id
from vllm_patches.spans.features.library.pins import MAX_SHARE, Pins
from vllm_patches.spans.features.library.preloader import Preload, Preloader
from vllm_patches.spans.features.library.register import State
from vllm_patches.spans.features.library.removals import Removals
from vllm_patches.spans.features.library.updater import CatalogueUpdater

# A page ends at this many documents or tokens. Describing one means hashing it, while the next step waits.
PAGE, _PAGE_TOKENS = 32, 16384

Description = dict[str, object]


@dataclass
class _Call:
    entries: list[Entry]
    num_preloads_left: int
    pin: bool
    removed: set[Entry] = field(default_factory=set)
    preloaded: Future[object] = field(default_factory=Future)


class Library:
    """`request_with_salt` makes a request for the base model, which is never queued."""

    def __init__(
        self,
        admission: Admission,
        planner: Planner,
        updater: CatalogueUpdater,
        counts: Counter[str],
        request_with_salt: Callable[[str | None], Request],
    ) -> None:
        self._admission, self.updater, self._request_with_salt = admission, updater, request_with_salt
        self._catalogue = updater.catalogue
        self.pins = Pins(admission.pool, planner.sources)
        self.preloader = Preloader(admission.pool, planner, counts, self._preloaded)
        self.removals = Removals(updater, planner)
        self.calls: dict[str, _Call] = {}
        self._has_pins_to_restore = self._waits_for_a_request = False
        # The requests that pins have given up their blocks for.
        self._borrowers: set[str] = set()
        self._waiting_for_pins: list[Future[object]] = []

    @property
    def can_teach(self) -> bool:
        return any(type(one).document_added is not Events.document_added for one in self._admission.listeners)

    def begin(self, call_id: str, texts: Sequence[Sequence[int]], salt: str | None, pin: bool) -> None:
        entries = self._note(texts, salt, pin)
        self.calls[call_id] = _Call(entries, len(set(entries)), pin)
        for entry in entries:
            entry.num_holds += 1
            entry.last_used = time.time()
            self.removals.call_off(entry)
            if pin:
                self.pins.add(entry, call_id)

    def adopt(self, state: State) -> None:
        """Takes over what another engine, or this one before a restart, was told of a document."""
        entry, pin = self._catalogue.entries.get(state.id), self.pins.by_id.get(state.id)
        if not state.pinned:
            self.unpin(state.id)
        lacks_pin = state.pinned and not (pin and pin.is_confirmed)
        if not (lacks_pin or (state.taught and self.can_teach and not (entry and entry.is_taught))):
            return
        try:
            (entry,) = self._note([state.tokens], state.salt, lacks_pin)
        except Refusal as refusal:
            logger.warning("span_cache: this engine leaves out %s of the catalogue: %s", state.id, refusal)
            return
        entry.last_used = max(entry.last_used, state.last_used)
        self.removals.call_off(entry)
        self._teach(entry)
        if lacks_pin:
            self.pins.add(entry, "")
            self.pins.end_call(entry, "", succeeded=True)
            self._has_pins_to_restore = True

    def settled(self) -> Future[object]:
        """It is done once the pins are back."""
        self._waiting_for_pins.append(Future())
        return self._waiting_for_pins[-1]

    def _note(self, texts: Sequence[Sequence[int]], salt: str | None, pin: bool) -> list[Entry]:
        request = self._request_with_salt(salt)
        documents = self._admission.documents(texts, self._admission.tenant(request))
        for index, (text, document) in enumerate(zip(texts, documents, strict=True)):
            try:
                self._admission.check_room(len(text), len(document.tokens))
            except Fallback as fallback:
                problem = f"has {len(text)} tokens, too many to splice. {fallback.reason.description}"
                raise Refusal(HTTPStatus.BAD_REQUEST, f"documents[{index}] {problem}") from None
        ids = [span_id(request.extra_hash_keys, text) for text in texts]
        if pin:
            sizes = {one: len(document.own_hashes) for one, document in zip(ids, documents, strict=True)}
            self._check_cap(sum(size for one, size in sizes.items() if one not in self.pins.by_id))
        noted = zip(ids, documents, texts, strict=True)
        return [self._catalogue.note(one, salt, document, len(text)) for one, document, text in noted]

    def load(self, call_id: str) -> Future[object]:
        call = self.calls[call_id]
        self.preloader.waiting += [Preload(entry, call_id) for entry in dict.fromkeys(call.entries)]
        self._waits_for_a_request = False
        return call.preloaded

    def end(self, call_id: str, succeeded: bool) -> list[Description]:
        if (call := self.calls.pop(call_id, None)) is None:
            return []
        self.preloader.cancel(lambda preload: preload.call_id == call_id)
        if not call.preloaded.done():
            call.preloaded.set_result(None)
        self._catalogue.refresh()
        for entry in call.entries:
            self.pins.end_call(entry, call_id, succeeded)
            entry.num_holds -= 1
            if succeeded and entry not in call.removed:
                self._teach(entry)
        return [self._describe(entry) for entry in call.entries] if succeeded else []

    def page(self, salt: str | None, after: str, with_absent: bool = False) -> dict[str, object]:
        """Some of a salt's documents, by id. `last` is the next page's `after`, or empty if there is none."""
        self._catalogue.refresh()
        entries, last, num_tokens = self._catalogue.page(salt, after, PAGE), "", 0
        for count, entry in enumerate(entries, 1):
            num_tokens += entry.length
            if count == PAGE or num_tokens > _PAGE_TOKENS:
                entries, last = entries[:count], entry.id
                break
        shown = (self._describe(entry) for entry in entries if entry not in self.removals.pending)
        return {"data": [one for one in shown if with_absent or one["place"] or one["pinned"]], "last": last}

    def unpin(self, entry_id: str) -> bool:
        if entry := self._catalogue.entries.get(entry_id):
            self.pins.unpin(entry)
        return entry is not None

    def remove(self, entry_id: str) -> dict[str, object] | None:
        self._catalogue.refresh()
        if (entry := self._catalogue.entries.get(entry_id)) is None:
            return None
        for preload in self.preloader.cancel(lambda preload: preload.entry is entry):
            self._preload_ended(preload)
        self.pins.remove(entry)
        for call in self.calls.values():
            call.removed.add(entry)
        entry.is_taught = False
        for listener in self._admission.listeners:
            listener.document_removed(entry.document.tenant, entry.text)
        return self.removals.remove(entry)

    @property
    def needs_a_step(self) -> bool:
        may_restore = self._has_pins_to_restore and not self._waits_for_a_request
        return bool(self.preloader) or may_restore or any(map(_is_due, self.calls.values()))

    def restore_pins(self, request_ids: Container[str], has_requests: bool) -> None:
        """Called before each step."""
        self._waits_for_a_request &= not has_requests
        if not self._has_pins_to_restore or self._waits_for_a_request:
            return
        if not any(one in request_ids for one in self._borrowers):
            self._has_pins_to_restore = False
            self._borrowers.clear()
            self._drop_restoring_preloads()
            for pin in self.pins.by_id.values():
                if not pin.source:
                    pin.entry.num_holds += 1
                    self.preloader.waiting.append(Preload(pin.entry))

    def lend_a_pin(self, request_id: str) -> bool:
        """Gives up the latest pin's blocks until the request has ended. False if no pin has any."""
        pin = next((one for one in reversed(self.pins.by_id.values()) if one.source), None)
        if pin:
            self.pins.give_up_blocks(pin)
            self._borrowers.add(request_id)
            self._has_pins_to_restore = True
        return pin is not None

    def give_up_all_blocks(self) -> None:
        self.preloader.give_up_blocks()
        for pin in self.pins.by_id.values():
            self.pins.give_up_blocks(pin)
        self._has_pins_to_restore = bool(self.pins.by_id)

    def cache_was_reset(self) -> None:
        """New weights may be preloaded after the reset, and stock vLLM computes nothing until the next
        request. So pins wait for that too."""
        self._drop_restoring_preloads()
        self._waits_for_a_request = True

    def step_aside(self, refusal: Refusal) -> None:
        for call_id, call in list(self.calls.items()):
            if not call.preloaded.done():
                call.preloaded.set_result(refusal.as_answer())
            self.end(call_id, succeeded=False)
        self._drop_restoring_preloads()
        for pin in list(self.pins.by_id.values()):
            self.pins.remove(pin.entry)
        self._has_pins_to_restore = False
        self.after_step()

    def after_step(self) -> None:
        if self.removals.pending:
            self.removals.finish_those_due()
        for call in filter(_is_due, self.calls.values()):
            call.preloaded.set_result(None)
        while self._waiting_for_pins and not self.needs_a_step:
            self._waiting_for_pins.pop().set_result(None)

    def _teach(self, entry: Entry) -> None:
        entry.is_taught = True
        for listener in self._admission.listeners:
            listener.document_added(entry.document.tenant, entry.text)

    def _check_cap(self, num_new_blocks_per_group: int) -> None:
        pins, pool = self.pins, self._admission.pool
        num_blocks = num_new_blocks_per_group * pool.num_groups
        if pins.num_blocks + num_blocks > pins.max_blocks:
            raise Refusal(
                HTTPStatus.CONFLICT,
                f"Pins may take {pins.max_blocks} blocks, {MAX_SHARE:.0%} of the KV cache. They take "
                f"{pins.num_blocks}, and these documents need {num_blocks} more. None of them was stored or "
                "pinned. Remove some pins, or store without one.",
            )

    def _describe(self, entry: Entry) -> Description:
        pin = self.pins.by_id.get(entry.id)
        return {
            "id": entry.id,
            "tokens": entry.length,
            "place": self.removals.place(entry),
            "pinned": bool(pin and pin.is_confirmed),
            "hits": entry.hits,
            "last_used": entry.last_used,
        }

    def _preloaded(self, preload: Preload) -> None:
        self.pins.preloaded(preload.entry)
        self._catalogue.may_have_arrived(preload.entry)
        self._preload_ended(preload)

    def _preload_ended(self, preload: Preload) -> None:
        if preload.call_id:
            self.calls[preload.call_id].num_preloads_left -= 1
        else:
            preload.entry.num_holds -= 1

    def _drop_restoring_preloads(self) -> None:
        for preload in self.preloader.cancel(lambda preload: not preload.call_id):
            self._preload_ended(preload)


def _is_due(call: _Call) -> bool:
    return call.num_preloads_left == 0 and not call.preloaded.done()
