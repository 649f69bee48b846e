"""Plans each step of the requests that have jobs, inside vLLM's own scheduling loop.

vLLM offers a request some tokens (`draft`), allocates its blocks (`allocate`), and may still preempt it
before the step is final (`commit`). It sees only the tokens that are really computed, a source's included,
so its budgets, priorities and preemption hold as they are.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_patches.spans.planning.plan import Skip
from vllm_patches.spans.planning.step import Copy, Row, Step, Walk, walk
from vllm_patches.spans.scheduler.admission import Job
from vllm_patches.spans.scheduler.stats import Tally
from vllm_patches.spans.store.sources import Source, Sources


@dataclass
class Draft:
    """`seen` is how far vLLM takes the request to be. `work` says how far to compute each source."""

    job: Job
    seen: int
    start: int
    walk: Walk
    work: dict[Source, int]
    tokens: int
    allocated: bool = False

    @property
    def extra_rows(self) -> int:
        return max(len(self.walk.segments) + len(self.work) - 1, 0)


class Planner:
    def __init__(self, scheduler: Any, tally: Tally) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._groups = len(scheduler.kv_cache_config.kv_cache_groups)
        self._tally = tally
        self.sources = Sources(scheduler)
        self.jobs: dict[str, Job] = {}
        # The rest is about the step being planned.
        self.drafts: dict[str, Draft] = {}
        self._claimed: set[Source] = set()
        self._extra_rows = 0
        self._tokens_used = 0

    def draft(self, job: Job, seen: int, offered: int) -> int:
        """How many tokens to compute for the job in this step. With 0 it waits."""
        request, skips = job.request, job.skips
        start = seen if job.rewind is None else min(seen, job.rewind)
        first = bisect.bisect_right(skips, start, key=lambda skip: skip.end)
        if first == len(skips) and job.rewind is None and not job.standing_in:
            return offered
        self._lease(job, first, start)
        tokens = self._budget(request, seen, offered)
        rows = max(self._free_rows() + _is_running(request), 1)
        # Room for sources was promised beside the prompt, not beside a resumed request's output too.
        limit = request.num_prompt_tokens if job.leases else request.num_tokens
        own = walk(skips, first, start, limit, tokens, rows, lambda i: _is_ready(job, i))
        used = sum(end - begin for begin, end in own.segments)
        work: dict[Source, int] = {}
        for source in job.leases.values():
            if used == tokens or len(own.segments) + len(work) == rows:
                break
            if not source.ready and source not in self._claimed and source not in work:
                work[source] = min(len(source.document.tokens), source.computed + tokens - used)
                used += work[source] - source.computed
        # vLLM schedules nothing for no tokens, so a step of copies alone carries one idle token.
        draft = self.drafts[request.request_id] = Draft(
            job, seen, start, own, work, used or int(own.end > start)
        )
        return draft.tokens

    def allocate(
        self, allocate_slots: Callable[..., Any], request: Any, tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._extra_rows and tokens and not _is_running(request) and self._free_rows() < 1:
            return None
        draft = self.drafts.get(request.request_id)
        if draft is None:
            blocks = allocate_slots(self._manager, request, tokens, *args, **kwargs)
        else:
            blocks = self._allocate_draft(allocate_slots, draft, **kwargs)
        if blocks is not None:
            self._tokens_used += tokens
        return blocks

    def commit(self, output: Any) -> None:
        self._tokens_used = 0
        if not self.drafts:
            return
        steps = {key: self._commit(draft) for key, draft in self.drafts.items() if draft.allocated}
        for draft in self.drafts.values():
            if not _is_running(draft.job.request):
                # A waiting request pins nothing, or it could keep the running ones from their blocks.
                self._release(draft.job)
        self.drafts, self._claimed, self._extra_rows = {}, set(), 0
        if steps:
            output.span_steps = steps

    def preempt(self, job: Job) -> None:
        request = job.request
        draft = self.drafts.pop(request.request_id, None)
        if draft and draft.allocated:
            self._claimed.difference_update(draft.work)
            self._extra_rows -= draft.extra_rows
        # A higher priority can take back a step whose blocks have been given their hashes already.
        first = request.num_computed_tokens // self._scheduler.block_size
        tables = self._manager.get_block_ids(request.request_id)
        self._manager.evict_blocks({block for table in tables for block in table[first:]})
        self._release(job)
        job.standing_in = False
        if not job.documents:
            del self.jobs[request.request_id]

    def finish(self, job: Job) -> None:
        self._release(job)
        del self.jobs[job.request.request_id]

    def _lease(self, job: Job, first: int, start: int) -> None:
        """Pin the next source, and the ones after it as far as the rest of the prompt would still fit."""
        if not job.documents:
            return
        size, pool = self._scheduler.block_size, self._manager.block_pool
        held = -(-start // size) if _is_running(job.request) else 0
        needed = self._groups * (-(-job.request.num_prompt_tokens // size) - held)
        mine = set(job.leases.values())
        needed += sum(source.missing_blocks for source in mine)
        for index in range(first + len(job.leases), len(job.skips)):
            source = self.sources.lease(job.documents[job.skips[index].span])
            needed += 0 if source in mine else source.missing_blocks
            if job.leases and needed > pool.get_num_free_blocks():
                self.sources.release(source)
                return
            mine.add(source)
            job.leases[index] = source

    def _release(self, job: Job, before: int | None = None) -> None:
        """Let go of the sources of skips that end at or before a position, or of all."""
        for index in list(job.leases):
            if before is not None and job.skips[index].end > before:
                return
            self.sources.release(job.leases.pop(index))

    def _budget(self, request: Any, seen: int, offered: int) -> int:
        """vLLM offers no more than the request has left, but sources and holes come on top of that."""
        scheduler = self._scheduler
        if offered < request.num_tokens - seen or scheduler.use_pp:
            return offered
        config = scheduler.scheduler_config
        left = min(scheduler.max_num_scheduled_tokens, config.max_num_batched_tokens) - self._tokens_used
        return max(offered, min(left, config.long_prefill_token_threshold or left))

    def _free_rows(self) -> int:
        scheduler = self._scheduler
        taken = len(scheduler.running) + scheduler.num_waiting_for_streaming_input + self._extra_rows
        return getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs) - taken

    def _allocate_draft(self, allocate_slots: Callable[..., Any], draft: Draft, **options: Any) -> Any:
        request = draft.job.request
        wanted = set(draft.work)
        if not _is_running(request) and draft.job.leases:
            # Admitted without room for its next source, it would only be preempted again.
            wanted.add(next(iter(draft.job.leases.values())))
            if request.num_output_tokens:
                options["full_sequence_must_fit"] = False
        options["reserved_blocks"] = options.get("reserved_blocks", 0) + sum(s.missing_blocks for s in wanted)
        options["delay_cache_blocks"] = True
        blocks = allocate_slots(self._manager, request, max(draft.walk.end - draft.seen, 1), **options)
        if blocks is None:
            return None
        draft.job.rewind = None
        self._manager.cache_blocks(request, draft.walk.end)
        for source in draft.work:
            self.sources.allocate(source)
        self._claimed.update(draft.work)
        self._extra_rows += draft.extra_rows
        draft.allocated = True
        return blocks

    def _commit(self, draft: Draft) -> Step:
        job, own = draft.job, draft.walk
        request = job.request
        rows = [Row(start, end) for start, end in own.segments]
        for source, end in draft.work.items():
            rows.append(
                Row(source.computed, end, source.document.tokens[source.computed : end], source.block_ids())
            )
            self._tally.stored(job, source, end)
            self.sources.publish(source, end, request)
        copies = []
        for index in own.passed if job.documents else ():
            skip, source = job.skips[index], job.leases[index]
            start = max(skip.start, draft.start)
            copies.append(Copy(start, skip.end, skip.offset + start - skip.start, source.block_ids()))
            self._tally.spliced(job, Skip(start, skip.end, skip.span, copies[-1].offset))
        final = bool(own.segments) and own.segments[-1][0] >= (job.skips[-1].end if job.skips else 0)
        job.standing_in = not final
        self._release(job, own.end)
        # vLLM is about to add the scheduled tokens.
        request.num_computed_tokens = own.end - draft.tokens
        idle = Row(0, 1, request.prompt_token_ids[:1], tuple([0] for _ in range(self._groups)))
        return Step(self._manager.get_block_ids(request.request_id), rows or [idle], copies, final)


def _is_running(request: Any) -> bool:
    return request.status.name == "RUNNING"


def _is_ready(job: Job, index: int) -> bool:
    return not job.documents or (index in job.leases and job.leases[index].ready)
