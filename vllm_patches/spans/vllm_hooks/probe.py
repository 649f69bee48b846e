"""The workers' part of a probe: keep the question's queries during the pass, and score them after it.

vLLM's output has no field for scores. They travel among its prompt log-probabilities, under keys that are
no request's id, since those are copied to the host without waiting.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.vllm_hooks import mla
from vllm_patches.spans.vllm_hooks.interfaces import InputBatch, ModelRunner, ModelRunnerOutput

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_patches.spans.kv.layout import Layer

Original = Callable[..., Any]

_KEY_PREFIX = "\0span-scores-"


class Scores(NamedTuple):
    tensor: "Tensor"

    def to_cpu_nonblocking(self) -> "Scores":
        return Scores(self.tensor.to("cpu", non_blocking=True))


def pop_scores(model_runner_output: ModelRunnerOutput, request_id: str) -> Sequence[float] | None:
    """In the engine's process."""
    scores = model_runner_output.prompt_logprobs_dict.pop(_KEY_PREFIX + request_id, None)
    return None if scores is None else scores.tensor.numpy()


class Scorer:
    """Only the last pipeline stage has layers to score, since only its output reaches the scheduler."""

    def __init__(self, runner: ModelRunner, layers: Sequence["Layer"], block_sizes: BlockSizes) -> None:
        self._runner, self._block_sizes = runner, block_sizes
        self._attention: Mapping[str, Any] = runner.compilation_config.static_forward_context
        self._layers = self._choose(layers) if runner.is_last_pp_rank else []
        # The last error in scoring.
        self.failure = ""
        self._steps: Mapping[str, Step] = {}
        self._in_batch: dict[str, slice] = {}
        self._queries: dict[tuple[str, str], Tensor] = {}
        for layer in self._layers:
            # On the object, because every attention backend has a class of its own.
            attention = self._attention[layer.name]
            if mla.is_latent(attention):
                forward = attention.forward_impl
                attention.forward_impl = functools.partial(self._keep_mla_queries, layer.name, forward)
            else:
                impl = attention.impl
                impl.forward = functools.partial(self._keep_queries, layer.name, impl.forward)
        if self._layers:
            runner.prompt_logprobs_worker.span_scorer = self

    @property
    def is_probing(self) -> bool:
        return bool(self._steps)

    def begin_step(self, steps: Mapping[str, Step]) -> None:
        self._steps = {key: step for key, step in steps.items() if step.question} if self._layers else {}
        self._in_batch, self._queries = {}, {}
        if self._runner.cudagraph_manager is not None:
            self._runner.cudagraph_manager.span_probe_in_batch = bool(self._steps)

    def find_questions(self, batch: InputBatch) -> None:
        """A question is the end of the row that has its request's id."""
        for request_id, step in self._steps.items():
            if question := step.question:
                end = int(batch.query_start_loc_np[batch.req_ids.index(request_id) + 1])
                self._in_batch[request_id] = slice(end - (question.end - question.start), end)

    def take_scores(self) -> dict[str, Scores]:
        """Nothing for a request whose queries were not seen, as when attention is compiled into the graph."""
        found = {
            _KEY_PREFIX + request_id: Scores(self._score_on_all_ranks(request_id, step))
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

    def _keep_queries(
        self, name: str, forward: Original, attention: Any, query: "Tensor", *args: Any, **kwargs: Any
    ) -> Any:
        self._keep(name, query)
        return forward(attention, query, *args, **kwargs)

    def _keep_mla_queries(self, name: str, forward: Original, q: "Tensor", *args: Any, **kwargs: Any) -> Any:
        self._keep(name, q)
        return forward(q, *args, **kwargs)

    def _keep(self, name: str, queries: "Tensor") -> None:
        """As they come, since an error within the forward pass would end the engine."""
        for request_id, tokens in self._in_batch.items():
            self._queries[request_id, name] = queries[tokens].clone()

    def _score_on_all_ranks(self, request_id: str, step: Step) -> "Tensor":
        """NaN if any rank fails. That one still joins the sum, for which the others wait."""
        import torch
        from vllm.distributed import tensor_model_parallel_all_reduce

        try:
            scores = self._score(request_id, step)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            scores = torch.full((step.rows[-1].end,), torch.nan, device=self._runner.device)
        return tensor_model_parallel_all_reduce(scores)

    def _score(self, request_id: str, step: Step) -> "Tensor":
        import numpy as np
        import torch

        from vllm_patches.spans.kv.layout import slot_numbers
        from vllm_patches.spans.kv.moves import upload
        from vllm_patches.spans.kv.shifts import angles_by_slot
        from vllm_patches.spans.worker.scoring import attention_received

        positions = np.arange(step.rows[-1].end)
        block_ids, size = self._block_sizes.in_smallest_blocks(step).block_ids, self._block_sizes.smallest
        tables = np.array([table[: -(-len(positions) // size)] for table in block_ids])
        slots = upload(torch.from_numpy(slot_numbers(tables, positions, size)), self._runner.device)
        scores = torch.zeros(len(positions), device=slots.device)
        ropes = {layer.rope for layer in self._layers} if step.shared else ()
        angles = {
            rope: angles_by_slot(rope, step.shared, tables.shape[1], size, slots.device) for rope in ropes
        }
        for layer in self._layers:
            attention = self._attention[layer.name]
            queries = _scaled_queries(attention, self._queries[request_id, layer.name])
            if layer.cache.element_size() == 1:
                queries = queries * _by_query_head(attention._k_scale, attention.num_heads)
            window, turns = _window_of(attention), angles.get(layer.rope, ())
            scores += attention_received(layer, queries, slots[layer.group], window, turns)
        return scores


def _scaled_queries(attention: Any, kept: "Tensor") -> "Tensor":
    """As [tokens, heads, size] in float32, so that their product with a key is the logit."""
    if mla.is_latent(attention):
        return mla.latent_queries(attention, kept)
    queries = kept.float().reshape(-1, attention.num_heads, attention.head_size) * attention.impl.scale
    is_quantised = kept.element_size() == 1
    return queries * _by_query_head(attention._q_scale, attention.num_heads) if is_quantised else queries


def _by_query_head(scale: "Tensor", num_heads: int) -> "Tensor":
    """As [heads, 1]. An fp8 scale is one number for the layer, or one for each KV head."""
    return scale.reshape(-1, 1).repeat_interleave(num_heads // scale.numel(), 0)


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
    if not getattr(self, "span_probe_in_batch", False) or batch.cg_mode.name != "FULL":
        return batch
    eager = type(batch.cg_mode).NONE
    return type(batch)(
        eager, num_tokens=num_tokens, num_reqs=num_reqs, num_active_loras=batch.num_active_loras
    )
