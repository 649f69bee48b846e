"""Building and starting an engine's features. One that cannot run steps aside alone, and says why."""

import contextlib
import pkgutil
from collections.abc import Iterable, Iterator

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.core.patch import Unsupported
from vllm_patches.spans.fallbacks import Obstacle
from vllm_patches.spans.feature import PATCH_NAME, Feature
from vllm_patches.spans.hooks import selection
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.hooks.engine.listener import Listener


class Listeners:
    """`obstacle` is set if the engine cannot splice without one that has stepped aside."""

    def __init__(self, cache: SpanCache, features: Iterable[Feature]) -> None:
        self._cache = cache
        self._attached: list[tuple[Feature, Listener]] = []
        self.obstacle: Obstacle | None = None
        self.available: list[Feature] = []
        for feature in features:
            with self._stepping_aside(feature):
                if problem := selection.why_unavailable(feature):
                    raise Unsupported(problem)
                if feature.listener:
                    listener = pkgutil.resolve_name(feature.listener)(feature.name, cache)
                    listener.attach()
                    self._attached.append((feature, listener))
                self.available.append(feature)

    def start(self) -> None:
        for feature, listener in self._attached:
            with self._stepping_aside(feature, listener):
                listener.start()
                self._cache.features[feature.name] = listener
        for started in self._cache.listeners:
            started.started()

    @contextlib.contextmanager
    def _stepping_aside(self, feature: Feature, listener: Listener | None = None) -> Iterator[None]:
        try:
            yield
        except Unsupported as problem:
            if feature.handles:
                self.obstacle = self.obstacle or selection.unhandled(feature.handles, str(problem))
                return
            if listener:
                listener.detach()
            subject = feature.switch.name if feature.switch else feature.name
            note(PATCH_NAME, feature.name, f"{subject} has no effect, since {problem}")
            logger.warning("span_cache: %s has no effect, since %s", subject, problem)
