"""The workers' part of a probe: keep the question's queries during the pass, and score them after it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import InputBatch, ModelRunner, Original
from vllm_patches.spans.messages import SCORES_PREFIX, ProbeScores, Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.repair import WEIGHT_OF_MIDDLE

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_patches.spans.hooks.worker.layers import LayerReader
    from vllm_patches.spans.kv.layout import Layer
    from vllm_patches.spans.kv.moves import Moves


class Scorer:
    """Only the last pipeline stage has layers to score, since only its output reaches the scheduler."""

    def __init__(
        self,
        runner: ModelRunner,
        layers: Sequence["Layer"],
        block_sizes: BlockSizes,
        reader_for: Callable[[object], "LayerReader"],
        listeners: Sequence[WorkerListener],
        trial: "Moves",
    ) -> None:
        """The kernel is tried on the keys at the sources of `trial`."""
        from vllm_patches.spans.worker.scoring import Shape
        from vllm_patches.spans.worker.self_check import verify_scoring

        self._runner, self._block_sizes, self._listeners = runner, block_sizes, listeners
        self._attention: Mapping[str, Any] = runner.compilation_config.static_forward_context
        self._layers = self._choose(layers) if runner.is_last_pp_rank else []
        # The last error in scoring, and why it is done in torch on a device that should run the kernel.
        self.failure = self.kernel_failure = ""
        self._steps: Mapping[str, Step] = {}
        self._in_batch: dict[str, slice] = {}
        self._queries: dict[tuple[str, str], Tensor] = {}
        self._readers = {layer.name: reader_for(self._attention[layer.name]) for layer in self._layers}
        for name, reader in self._readers.items():
            reader.watch_queries(self._attention[name], functools.partial(self._keep, name))
        if self._layers:
            modules = {layer: self._attention[layer.name] for layer in self._layers}
            shapes = {layer: Shape(_window_of(one), one.num_heads) for layer, one in modules.items()}
            self._scoring, self.kernel_failure = verify_scoring(shapes, trial)
            runner.prompt_logprobs_worker.span_scorer = self

    @property
    def is_probing(self) -> bool:
        return bool(self._steps)

    def begin_step(self, steps: Mapping[str, Step]) -> None:
        self._steps = {key: step for key, step in steps.items() if step.question} if self._layers else {}
        self._in_batch, self._queries = {}, {}
        if self._runner.cudagraph_manager is not None:
            self._runner.cudagraph_manager.span_step_needs_python = bool(self._steps)

    def find_questions(self, batch: InputBatch) -> None:
        """A question is the end of the row that has its request's id."""
        for request_id, step in self._steps.items():
            if question := step.question:
                end = int(batch.query_start_loc_np[batch.req_ids.index(request_id) + 1])
                self._in_batch[request_id] = slice(end - (question.end - question.start), end)

    def take_scores(self) -> dict[str, ProbeScores]:
        """Nothing for a request whose queries were not seen, as when attention is compiled into the graph."""
        found = {
            SCORES_PREFIX + request_id: ProbeScores(self._score_on_all_ranks(request_id, step))
            for request_id, step in self._steps.items()
            if all((request_id, layer.name) in self._queries for layer in self._layers)
        }
        self.begin_step({})
        return found

    def _choose(self, layers: Sequence["Layer"]) -> list["Layer"]:
        """The later half, where attention follows meaning; of those, the ones that see the whole prompt."""
        from vllm.model_executor.models.utils import extract_layer_index

        middle = self._runner.model_config.hf_text_config.num_hidden_layers // 2
        layers = [layer for layer in layers if layer.layout.keys]
        later = [layer for layer in layers if extract_layer_index(layer.name) >= middle] or layers
        return [layer for layer in later if not _window_of(self._attention[layer.name])] or later

    def _keep(self, name: str, queries: "Tensor") -> None:
        """As they come, since an error within the forward pass would end the engine."""
        for request_id, tokens in self._in_batch.items():
            self._queries[request_id, name] = queries[tokens].clone()

    def _score_on_all_ranks(self, request_id: str, step: Step) -> "Tensor":
        """NaN if any rank fails. That one still gives its part, for which the others wait."""
        import torch
        from vllm.distributed import tensor_model_parallel_all_gather

        try:
            scores = self._score(request_id, step)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            scores = torch.full((step.rows[-1].end,), torch.nan, device=self._runner.device)
        return tensor_model_parallel_all_gather(scores[None], dim=0).amax(0)

    def _score(self, request_id: str, step: Step) -> "Tensor":
        import numpy as np
        import torch

        from vllm_patches.spans.hooks.worker.layers import by_query_head
        from vllm_patches.spans.kv.layout import slot_numbers
        from vllm_patches.spans.kv.moves import upload
        from vllm_patches.spans.worker.scoring import Asking

        positions = np.arange(step.rows[-1].end)
        block_ids, size = self._block_sizes.in_smallest_blocks(step).block_ids, self._block_sizes.smallest
        tables = np.array([table[: -(-len(positions) // size)] for table in block_ids])
        slots = upload(torch.from_numpy(slot_numbers(tables, positions, size)), self._runner.device)
        angles = {
            rope: found
            for rope in {layer.rope for layer in self._layers}
            for listener in self._listeners
            if (found := listener.key_angles(step, rope, tables.shape[1]))
        }
        queries = {}
        for layer in self._layers:
            attention, kept = self._attention[layer.name], self._queries[request_id, layer.name]
            queries[layer] = self._readers[layer.name].scaled_queries(attention, kept)
            if layer.cache.element_size() == 1:
                queries[layer] = queries[layer] * by_query_head(attention._k_scale, attention.num_heads)
        weights = None
        if step.question and step.question.middle:
            by_position = torch.ones(len(positions))
            for start, end in step.question.middle:
                by_position[start:end] = WEIGHT_OF_MIDDLE
            weights = upload(by_position[step.question.start :], slots.device)
        return self._scoring(Asking(queries, slots, angles, weights))


def _window_of(attention: Any) -> int:
    """0 for full attention. For scoring, Llama 4's fixed chunks are near enough to a sliding window."""
    return attention.sliding_window or getattr(attention, "attention_chunk_size", 0)


def compute_prompt_logprobs(original: Original, self: object, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    scorer = getattr(self, "span_scorer", None)
    return {**result, **scorer.take_scores()} if scorer and scorer.is_probing else result


def dispatch(
    original: Original, self: object, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any
) -> Any:
    """A full CUDA graph replays attention without Python, so a probe's step runs without one."""
    batch = original(self, num_reqs, num_tokens, *args, **kwargs)
    if not getattr(self, "span_step_needs_python", False) or batch.cg_mode.name != "FULL":
        return batch
    eager = type(batch.cg_mode).NONE
    return type(batch)(
        eager, num_tokens=num_tokens, num_reqs=num_reqs, num_active_loras=batch.num_active_loras
    )
