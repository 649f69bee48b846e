"""Answers the API servers' calls, and keeps the engine in line with the others on its folder.

The engine's thread does its own part of a call at once. The clerk's thread does the disk's part, and answers.
What other engines have written comes back through the `_inbox`.
"""

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from http import HTTPStatus

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.backing import Files
from vllm_patches.spans.features.library import service, updater
from vllm_patches.spans.features.library.calls import Refusal
from vllm_patches.spans.features.library.catalogue import Entry
from vllm_patches.spans.features.library.clerk import Clerk
from vllm_patches.spans.features.library.register import Label, State
from vllm_patches.spans.hooks.engine.database import DISK_ERRORS, repeat

POLL_SECONDS = 1.0
# Of other engines' changes: the most that are read at once, and that delay one step.
_READ_AT_ONCE, _TAKEN_AT_ONCE = 1024, 64


class Desk:
    """`wake` makes an idle engine take a step. It is called from another thread."""

    def __init__(self, library: service.Library, files: Files | None, wake: Callable[[], None]) -> None:
        self._library, self._wake = library, wake
        self.begin, self.load = library.begin, library.load
        self._clerk = Clerk(files, library.updater.used, library.updater.catalogue.entries)
        self._thread = ThreadPoolExecutor(1, "span-cache-clerk")
        self._is_shared = bool(files and files.home)
        self._inbox: deque[Callable[[], None]] = deque()
        # By id, this engine's changes that the register lacks. What it says of these is out of date.
        self._unwritten: Counter[str] = Counter()
        self._revision, self._has_warned = 0, False
        self.stop = threading.Event()
        library.removals.on_finished = self._remove_files
        try:
            self._revision, states = self._clerk.register.at_start(updater.MAX_ABSENT_TOKENS)
        except DISK_ERRORS as error:
            self._warn(error)
            states = []
        for state in states:
            library.adopt(state)
        repeat(self._tick, POLL_SECONDS, self.stop)

    @property
    def has_news(self) -> bool:
        return bool(self._inbox)

    def take_news(self) -> None:
        for _ in range(min(len(self._inbox), _TAKEN_AT_ONCE)):
            self._inbox.popleft()()

    def close(self) -> None:
        self.stop.set()
        self._later(self._clerk.enter_uses).result()

    def catch_up(self) -> Future[object]:
        """Call again for as long as the answer is true. The engine then knows what the others have done."""

        def read() -> bool:
            self._upkeep()
            return self.has_news

        return self._later(read)

    def settled(self) -> Future[object]:
        return self._library.settled()

    def end(self, call_id: str, succeeded: bool, labels: Sequence[Sequence[str]] = ()) -> object:
        call = self._library.calls.get(call_id)
        shown = self._library.end(call_id, succeeded)
        if not (call and succeeded):
            return shown
        named = [Label(*one) for one in labels] or [Label()] * len(call.entries)
        # One that was removed while the call was under way stays removed.
        kept = [
            (entry, label)
            for entry, label in zip(call.entries, named, strict=True)
            if entry not in call.removed
        ]
        entries, teach = [entry for entry, _ in kept], self._is_shared and self._library.can_teach
        add = functools.partial(
            self._clerk.add, entries, [label for _, label in kept], shown, call.pin, teach
        )
        return self._later(add, [entry.id for entry in entries])

    def page(self, salt: str | None, after: str) -> Future[object]:
        own = self._library.page(salt, after, with_absent=True)
        return self._later(functools.partial(self._clerk.page, salt, after, own, service.PAGE))

    def unpin(self, span_id: str) -> Future[object]:
        is_known = self._library.unpin(span_id)
        return self._later(lambda: self._clerk.register.unpinned(span_id) or is_known, [span_id])

    def unlabel(self, span_id: str, synced_from: str) -> Future[object]:
        return self._later(functools.partial(self._clerk.register.unlabelled, span_id, synced_from))

    def remove(self, span_id: str) -> Future[object]:
        entry = self._library.updater.catalogue.entries.get(span_id)
        own = self._library.remove(span_id)
        remove = functools.partial(
            self._clerk.remove, span_id, time.time(), entry.document if entry else None, own
        )
        return self._later(remove, [span_id])

    def _remove_files(self, entry: Entry) -> None:
        self._later(functools.partial(self._clerk.remove_files, entry.id, entry.document))

    def _later(self, work: Callable[[], object], changed: Sequence[str] = ()) -> Future[object]:
        self._unwritten.update(changed)

        def answer() -> object:
            try:
                return work()
            except DISK_ERRORS as error:
                message = (
                    f"The catalogue cannot be used ({error}). This engine has done its part, but other "
                    "replicas and a restart will not know. Mend the folder, and call again."
                )
                return Refusal(HTTPStatus.INSUFFICIENT_STORAGE, message).as_answer()
            finally:
                if changed:
                    self._inbox.append(functools.partial(self._written, changed))

        return self._thread.submit(answer)

    def _written(self, ids: Sequence[str]) -> None:
        self._unwritten -= Counter(ids)

    def _tick(self) -> None:
        try:
            self._thread.submit(self._upkeep).result()
        except RuntimeError:
            # Python is exiting.
            self.stop.set()

    def _upkeep(self) -> None:
        try:
            self._read_changes()
            self._clerk.enter_uses()
            self._clerk.sweep()
            self._has_warned = False
        except DISK_ERRORS as error:
            self._warn(error)

    def _read_changes(self) -> None:
        while self._is_shared and (states := self._clerk.register.changes(self._revision, _READ_AT_ONCE)):
            self._revision = states[-1].revision
            self._inbox += [functools.partial(self._follow, state) for state in states]
            self._wake()

    def _follow(self, state: State) -> None:
        if state.id in self._unwritten:
            return
        entry = self._library.updater.catalogue.entries.get(state.id)
        if entry and entry.last_used < state.removed and state.last_used <= state.removed:
            if entry not in self._library.removals.pending:
                self._library.remove(state.id)
                self._remove_files(entry)
        else:
            self._library.adopt(state)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            logger.warning("span_cache: the catalogue of documents cannot be used: %s", error)
        self._has_warned = True
