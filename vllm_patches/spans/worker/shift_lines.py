"""Keeps the attention backend's shift tables in step with the requests that share blocks."""

from collections.abc import Iterable, Sequence

from vllm_patches.spans.kv.shifts import ShiftTable
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.worker.rows import BatchRow


class ShiftLines:
    """A request has a line in every table from its first step with shared blocks until it leaves."""

    def __init__(self, tables: Sequence[ShiftTable], num_lines: int) -> None:
        self._tables = tables
        self._unused = list(range(num_lines - 1, 0, -1))
        self._by_request: dict[str, int] = {}
        # For the rows of this step's plans. A request's own id may stand for a source's row.
        self._by_row: dict[str, int] = {}

    def remove(self, request_id: str) -> None:
        if line := self._by_request.pop(request_id, 0):
            self._unused.append(line)

    def add_step(self, request_id: str, step: Step, rows: Iterable[BatchRow]) -> None:
        if step.shared and request_id not in self._by_request:
            self._by_request[request_id] = self._unused.pop()
        if line := self._by_request.get(request_id, 0):
            for table in self._tables:
                table.write(line, tuple(step.shared))
            self._by_row.update((row.request_id, 0 if row.is_source else line) for row in rows)

    def set_batch(self, row_ids: Sequence[str]) -> None:
        """Before every forward pass."""
        by_row, self._by_row = self._by_row, {}
        lines = [by_row.get(row_id, self._by_request.get(row_id, 0)) for row_id in row_ids]
        for table in self._tables:
            table.set_batch(lines)
