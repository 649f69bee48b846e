"""The library's ties to vLLM's engine."""

import contextlib
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.features.library import PRELOAD, ROUTES
from vllm_patches.spans.features.library.calls import ENGINE_METHOD, OPERATIONS, Refusal, refusal_for
from vllm_patches.spans.features.library.desk import Desk
from vllm_patches.spans.features.library.job import Preloading
from vllm_patches.spans.features.library.service import Library
from vllm_patches.spans.features.library.updater import CatalogueUpdater
from vllm_patches.spans.hooks.engine.adapters import RequestAdapter
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.hooks.outputs import unqueued_request
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.planning.keys import Document


def answer_calls(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """For an engine whose scheduler is not vLLM's, which gets no listener and still has to say why."""
    setattr(self, ENGINE_METHOD, lambda *call: refusal_for(FallbackReason.CONFIGURATION).as_answer())
    return original(self, *args, **kwargs)


class LibraryListener(Listener):
    """Every engine keeps its catalogue up to date, for the gauges. Only one with the routes or a preload
    has a `library`, and a `desk` in front of it."""

    library: Library | None = None
    desk: Desk | None = None

    def attach(self) -> None:
        if self.cache.engine:
            setattr(self.cache.engine, ENGINE_METHOD, self._answer)

    def start(self) -> None:
        cache, has_routes = self.cache, ROUTES.read() or bool(PRELOAD.read())
        self.updater = CatalogueUpdater(cache.admission, cache.cached_blocks, cache.stats.counts, has_routes)
        self.wrap(self.scheduler.kv_cache_manager.block_pool, "get_new_blocks", self._get_new_blocks)
        if has_routes:
            library = Library(
                cache.admission, cache.planner, self.updater, cache.stats.counts, self._request_with_salt
            )
            self._job = Preloading(library, cache)
            cache.background.add(self._job)
            self.library = library

    def started(self) -> None:
        if self.library:
            self.desk = Desk(self.library, self.cache.planner.sources.backing.files, self._wake)
            self.wrap(self.scheduler, "shutdown", self._shut_down)

    def arrived(self, request: interfaces.Request) -> None:
        self.step_began()

    def step_began(self) -> None:
        if self.desk and not self.cache.obstacle:
            self.desk.take_news()

    def spliced(self, request: Request, document: Document, is_hit: bool) -> None:
        self.updater.spliced(request, document, is_hit)

    def leaves_blocks(self, state: RequestState, is_preempted: bool) -> None:
        self.updater.leaves_blocks(state)

    def step_ended(self) -> None:
        if library := self.library:
            library.after_step()
            self.updater.update_gauges(len(library.pins.by_id), library.pins.num_blocks)
            self._job.has_news = False
            self._job.has_news |= bool(self.desk and self.desk.has_news)
        else:
            self.updater.update_gauges()

    def invalidating(self, change: Change) -> None:
        if self.library and change is not Change.ADAPTER:
            self.library.give_up_all_blocks()

    def invalidated(self, change: Change) -> None:
        if change is Change.ADAPTER:
            return
        self.updater.catalogue.pool_was_emptied()
        if self.library:
            self.library.cache_was_reset()
            self._job.has_news = True

    def stepped_aside(self, reason: FallbackReason) -> None:
        if self.library:
            self.library.step_aside(refusal_for(reason))
        if self.desk:
            self.desk.stop.set()

    def _answer(self, operation: str, arguments: Sequence[object]) -> object:
        try:
            if self.cache.obstacle:
                raise refusal_for(self.cache.obstacle)
            if self.desk is None:
                message = f"Set {ROUTES.name}=1 where the engine runs too, not only for the API server."
                raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
            if operation not in OPERATIONS:
                message = "The engine runs another release of vllm-patches than the API server."
                raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
            self.desk.take_news()
            result = getattr(self.desk, operation)(*arguments)
        except Refusal as refusal:
            return refusal.as_answer()
        self._job.has_news |= operation not in ("page", "catch_up")
        return result

    def _wake(self) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        self._job.has_news = True
        # An engine in its caller's process has no queue, and takes the news with its next request.
        with contextlib.suppress(AttributeError, ReferenceError):
            self.cache.engine.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _shut_down(self, original: Original) -> None:
        if self.desk:
            self.desk.close()
        original()

    def _get_new_blocks(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        blocks = original(*args, **kwargs)
        self.updater.handed_out(blocks)
        return blocks

    def _request_with_salt(self, salt: str | None) -> RequestAdapter:
        request = unqueued_request("span-library", [0])
        request.cache_salt = salt
        return RequestAdapter(request, self.scheduler)
