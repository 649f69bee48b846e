"""M-RoPE on the workers. It gives each token a position in time, height and width.

For text all three are equal, which is plain RoPE, so sources and the splice need nothing new. But an image
takes fewer positions than tokens, and the text after it lags behind its index:

    index      0  1   2  3  4  5   6  7  8
               text   image 2x2    [ span ]
    position   0  1   2  2  3  3   4  5  6     (height)

Only the model knows by how much, so the workers ask it, and rotate a span's keys by that much less.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import NewRequestData, require_attributes
from vllm_patches.spans.messages import Step
from vllm_patches.spans.models.mrope.interfaces import RopeState
from vllm_patches.spans.worker.repeated_prompt import LENGTH
from vllm_patches.spans.worker.rows import BatchRow, RowTokens
from vllm_patches.spans.worker.self_check import Failed


class Positions(WorkerListener):
    """Those of each request with a plan, as [dimensions, tokens]."""

    def start(self) -> None:
        state: Any = getattr(self.runner.model_state, "rope_state", None)
        require_attributes((RopeState, state))
        self._state: RopeState = state
        self._model: Any = self.runner.get_model()
        self._by_request: dict[str, np.ndarray] = {}
        if (self.ask_model([self.runner.vocab_size // 3] * LENGTH, []) != np.arange(LENGTH)).any():
            raise Failed("its M-RoPE does not number the tokens of a text one by one")
        self.wrap(state, "init_prefill_positions", self._stage)

    def request_came(self, request: NewRequestData) -> None:
        self._by_request[request.req_id] = self.ask_model(request.prefill_token_ids, request.mm_features)

    def request_left(self, request_id: str) -> None:
        self._by_request.pop(request_id, None)

    def ask_model(self, tokens: Sequence[int], mm_features: Sequence[object]) -> np.ndarray:
        return self._model.get_mrope_input_positions(tokens, mm_features)[0].cpu().numpy()

    def row_made(self, request_id: str, row: BatchRow, tokens: RowTokens) -> None:
        if row.is_source:
            tokens.positions = [list(range(row.start, row.end))] * self._state.num_dims
        else:
            tokens.positions = self._by_request[request_id][:, row.start : row.end].tolist()

    def adjust_copies(self, request_id: str, step: Step) -> Step:
        positions = self._by_request[request_id][0]
        copies = [
            copy._replace(extra_shift=copy.extra_shift + int(positions[copy.start]) - copy.start)
            if copy.is_from_source
            else copy
            for copy in step.copies
        ]
        return step._replace(copies=copies)

    def _stage(
        self, original: Callable[..., None], index: int, model: Any, tokens: Any, *args: Any, **kwargs: Any
    ) -> None:
        """To vLLM a virtual request's prompt is empty, and the model could give it no positions."""
        if (positions := getattr(tokens, "positions", None)) is None:
            return original(index, model, tokens, *args, **kwargs)
        state = self._state
        state.prefill_delta.np[index] = positions[0][-1] + 1 - tokens.start - len(positions[0])
        for dimension, values in enumerate(positions):
            state.prefill_positions.stage_write(state.num_dims * index + dimension, tokens.start, values)
