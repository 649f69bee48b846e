"""The base class of a feature's part in the engine's process."""

from vllm_patches.core import objects
from vllm_patches.core.patch import Undo
from vllm_patches.spans.engine.events import Events
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.interfaces import Original


class Listener(Events):
    """It hears of `Events` once it has started. `attach` and `start` raise `Unsupported` to step aside."""

    def __init__(self, name: str, cache: SpanCache) -> None:
        self.name, self.cache, self.scheduler = name, cache, cache.scheduler
        self._undo: list[Undo] = []

    def attach(self) -> None:
        """Before the self-check, also in an engine that will not splice."""

    def start(self) -> None:
        """The self-check has passed, and the cache has its planner."""

    def announcement(self) -> str:
        """A clause for the line in which the engine says that it splices."""
        return ""

    def count(self, metric: str, amount: int = 1) -> None:
        self.cache.stats.counts[metric] += amount

    def wrap(self, holder: object, method: str, wrapper: Original) -> None:
        """Calls go to `wrapper(original, *args, **kwargs)`. The feature must have declared the method."""
        self._undo.append(objects.wrap(PATCH_NAME, self.name, holder, method, wrapper))

    def detach(self) -> None:
        while self._undo:
            self._undo.pop()()
