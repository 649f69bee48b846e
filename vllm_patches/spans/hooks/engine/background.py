"""Background jobs: work that no request has asked for, in what requests leave of each step.

A job is not a request. It takes free blocks before vLLM schedules a step, gives them back if a request needs
them, and adds its rows once the step is settled. They stand under an id that vLLM's scheduler does not know,
and so passes over when the results come back, as it does for an aborted request.
"""

import abc
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from vllm_patches.core import objects
from vllm_patches.spans import interfaces
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks.engine.adapters import LimitsAdapter, PoolAdapter
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.drafting import Drafting


class Slack(NamedTuple):
    """What is left of a settled step. `num_tokens` has yet to be charged for a drafter's in the job's
    rows."""

    output: interfaces.SchedulerOutput
    num_tokens: int
    num_rows: int


class Work(NamedTuple):
    """The workers get `request`. With a `step`, they compute that step's rows in its place."""

    request: interfaces.NewRequestData
    num_tokens: int
    step: Step | None = None


class Job(abc.ABC):
    # Whether data-parallel ranks that take each step together should all step for this job alone.
    wakes_other_ranks = False
    # If so, a step without tokens takes its counts to the front end.
    has_news = False

    @property
    @abc.abstractmethod
    def needs_a_step(self) -> bool: ...

    @property
    def is_overdue(self) -> bool:
        """If so, it may keep blocks from requests that have not started."""
        return False

    @abc.abstractmethod
    def take_blocks(self, num_running: int, num_waiting: int) -> None:
        """Before each step, since vLLM has the workers zero new blocks as part of it."""

    @abc.abstractmethod
    def work(self, row_id: str, slack: Slack) -> Work | None: ...

    def holds_up(self, request: interfaces.Request) -> bool:
        return False

    @abc.abstractmethod
    def make_room(self, request: interfaces.Request) -> bool:
        """The request does not fit. Returns whether the job has given up any blocks."""


class Background:
    """Of the `jobs`, the first with work gets a step's slack, and the last gives way first."""

    def __init__(self, scheduler: interfaces.Scheduler, engine: Any, drafting: Drafting) -> None:
        self._scheduler, self._engine, self._drafting = scheduler, engine, drafting
        self._pausing = cast(interfaces.PausingScheduler, scheduler)
        self.jobs: list[Job] = []
        self._row_numbers, self._row_in_workers = itertools.count(), ""

    def add(self, job: Job) -> None:
        if not self.jobs:
            interfaces.require_attributes((interfaces.PausingScheduler, self._scheduler))
            # Data-parallel ranks that step together ask the first of these whether any of them has work.
            wrap = functools.partial(objects.wrap, PATCH_NAME, "background_jobs", self._scheduler)
            wrap("has_unfinished_requests", self._has_unfinished_requests)
            wrap("has_requests", self._has_requests)
        self.jobs.append(job)

    def schedule(self, original: Callable[[], interfaces.SchedulerOutput]) -> interfaces.SchedulerOutput:
        jobs = self.jobs if self._may_step() else []
        for job in jobs:
            job.take_blocks(*self._pausing.get_request_counts())
            if job.wakes_other_ranks and job.needs_a_step:
                self._wake_other_ranks()
        output = original()
        if self._row_in_workers:
            # Not as finished, which a worker would tell its KV connector.
            output.preempted_req_ids = {*(output.preempted_req_ids or ()), self._row_in_workers}
            self._row_in_workers = ""
        if jobs:
            self._add_work(output)
        return output

    def allocate(self, request: interfaces.Request, original: Callable[[], object]) -> object:
        if any(job.holds_up(request) for job in self.jobs):
            return None
        while (blocks := original()) is None and any(job.make_room(request) for job in reversed(self.jobs)):
            pass
        return blocks

    def _add_work(self, output: interfaces.SchedulerOutput) -> None:
        scheduler, num_live = self._scheduler, output.total_num_scheduled_tokens
        steps = getattr(output, "span_steps", {})
        num_extra_rows = sum(len(step.rows) - 1 for step in steps.values())
        num_tokens = min(
            scheduler.max_num_scheduled_tokens, scheduler.scheduler_config.max_num_batched_tokens
        )
        num_tokens -= (
            num_live + (len(output.num_scheduled_tokens) + num_extra_rows) * self._drafting.num_tokens_per_row
        )
        slack = Slack(output, num_tokens, LimitsAdapter(scheduler).num_free_rows - num_extra_rows)
        row_id = f"\0span-job-{next(self._row_numbers)}"
        # vLLM counts the steps that have tokens, to know when freed blocks are no longer being written.
        was_not_counted = scheduler.defer_block_free and not num_live
        scheduler.sched_step_seq += was_not_counted
        num_deferred = len(scheduler.deferred_frees)
        work = next(filter(None, (job.work(row_id, slack) for job in self.jobs)), None)
        if work is None:
            scheduler.sched_step_seq -= was_not_counted
            # Blocks that a job has just freed would otherwise wait for a step that does not come.
            for _, blocks in [
                scheduler.deferred_frees.pop() for _ in range(len(scheduler.deferred_frees) - num_deferred)
            ]:
                PoolAdapter(scheduler).free([blocks])
            return
        self._row_in_workers = row_id
        output.scheduled_new_reqs = [*output.scheduled_new_reqs, work.request]
        output.num_scheduled_tokens = {**output.num_scheduled_tokens, row_id: work.num_tokens}
        output.total_num_scheduled_tokens += work.num_tokens
        if work.step:
            vars(output)["span_steps"] = {**steps, row_id: work.step}

    def _may_step(self) -> bool:
        is_up = getattr(self._engine, "is_running", lambda: True)
        return self._pausing.pause_state.name == "UNPAUSED" and is_up()

    def _has_unfinished_requests(self, original: Original) -> bool:
        return original() or (
            any(job.wakes_other_ranks and job.needs_a_step for job in self.jobs) and self._may_step()
        )

    def _has_requests(self, original: Original) -> bool:
        return original() or (any(job.needs_a_step or job.has_news for job in self.jobs) and self._may_step())

    def _wake_other_ranks(self) -> None:
        """The ranks of a mixture of experts share each forward pass. A request would wake them."""
        from vllm.v1.engine import EngineCoreOutputs

        engine = self._engine
        if hasattr(engine, "current_wave") and not engine.engines_running:
            engine.engines_running = True
            if engine.has_coordinator:
                engine.output_queue.put_nowait((-1, EngineCoreOutputs(start_wave=engine.current_wave)))
