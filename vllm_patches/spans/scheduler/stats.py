"""What the span cache has done, as counted in the engine: for `cached_tokens`, the metrics and the log."""

from collections import Counter
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.planning import plan
from vllm_patches.spans.planning.plan import Skip
from vllm_patches.spans.scheduler.admission import Fallback, Job
from vllm_patches.spans.store.sources import Source


class Tally:
    """`counts` holds what the front end has not been told yet. A fallback's key is "fallbacks:<reason>"."""

    def __init__(self, already_said: str = "") -> None:
        self.counts: Counter[str] = Counter()
        self._said = {already_said}
        self._debug = settings.DEBUG.read()

    def fell_back(self, request: Any, fallback: Fallback) -> None:
        reason, cause = str(fallback), fallback.__cause__
        self.counts[f"fallbacks:{reason}"] += 1
        if self._debug or reason not in self._said:
            self._said.add(reason)
            detail = f" ({type(cause).__name__}: {cause})" if cause else ""
            later = "" if self._debug else "; later ones are only counted"
            logger.warning(
                "span_cache: request %s runs exactly: %s%s%s", request.request_id, reason, detail, later
            )

    def admitted(self, job: Job, computed: int) -> None:
        request = job.request
        if self._debug and job.documents:
            layout = plan.describe(job.skips, computed, request.num_prompt_tokens)
            logger.info("span_cache: request %s: %s", request.request_id, layout)
        if request.num_preemptions:
            return
        if job.documents:
            in_spans = sum(end - max(start, computed) for start, end in request.spans if end > computed)
            spliced = sum(skip.end - max(skip.start, computed) for skip in job.skips if skip.end > computed)
            self.counts["recomputed_tokens"] += in_spans - spliced
        else:
            in_holes = sum(end - start for start, end in job.holes)
            self.counts["recomputed_tokens"] += in_holes
            _add_cached(request, external=-in_holes)

    def stored(self, job: Job, source: Source, end: int) -> None:
        job.stored.setdefault(source.document.key, source.computed)
        self.counts["stored_tokens"] += end - source.computed

    def spliced(self, job: Job, skip: Skip) -> None:
        document = job.documents[skip.span]
        stored = job.stored.get(document.key, len(document.tokens))
        if skip.span not in job.counted:
            job.counted.add(skip.span)
            self.counts["misses" if document.key in job.stored else "hits"] += 1
        if not job.request.num_preemptions:
            reused = max(min(skip.end - skip.start, stored - skip.offset), 0)
            self.counts["reused_tokens"] += reused
            _add_cached(job.request, local=reused)


def _add_cached(request: Any, local: int = 0, external: int = 0) -> None:
    if stats := request.prefill_stats:
        stats.set(
            stats.num_prompt_tokens,
            stats.num_local_cached_tokens + local,
            max(stats.num_external_cached_tokens + external, 0),
        )
