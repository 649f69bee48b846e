"""Requests on vLLM's own scheduler, one at a time, with no forward pass."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_patches.spans import messages
from vllm_patches.spans.planning.plan import Plan

MODES = STOCK, MARKED, DISCOVERED = "stock", "marked", "discovered"


class Sent(NamedTuple):
    """`answer` is what the model is taken to answer with."""

    token_ids: Sequence[int]
    extra_args: Mapping[str, object] | None = None
    salt: str | None = None
    answer: Sequence[int] = (0,)


class Simulation:
    """`scores` stands in for a probe. `reasons` counts why requests with spans ran exactly."""

    def __init__(self, scheduler: Any, block_hasher: Any, scores: Callable[[Plan], np.ndarray]) -> None:
        self._scheduler, self._block_hasher, self._scores, self._num_sent = scheduler, block_hasher, scores, 0
        self.reasons: Counter[str] = Counter()

    def send(self, sent: Sent) -> int:
        """The tokens that it computed before its answer began."""
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(max_tokens=len(sent.answer), ignore_eos=True, extra_args=sent.extra_args)
        self._num_sent += 1
        name, tokens = str(self._num_sent), list(sent.token_ids)
        request = Request(name, tokens, params, None, cache_salt=sent.salt, block_hasher=self._block_hasher)
        self._scheduler.add_request(request)
        num_computed = 0
        while self._scheduler.has_requests():
            output = self._scheduler.schedule()
            num_computed += 0 if request.num_output_tokens else output.total_num_scheduled_tokens
            by_client = self._scheduler.update_from_output(output, self._result(output, request, sent))
            outcomes = (messages.take_outcome(one) for each in by_client.values() for one in each.outputs)
            self.reasons.update(one.reason for one in outcomes if one and one.reason)
        return num_computed

    def _result(self, output: Any, request: Any, sent: Sent) -> Any:
        import torch
        from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

        names = list(output.num_scheduled_tokens)
        sampled = [
            [] if request.is_prefill_chunk else [sent.answer[request.num_output_tokens]] for _ in names
        ]
        result = dataclasses.replace(
            EMPTY_MODEL_RUNNER_OUTPUT, req_ids=names, sampled_token_ids=sampled, prompt_logprobs_dict={}
        )
        for name, step in getattr(output, "span_steps", {}).items():
            if step.question:
                scores = self._scores(self._scheduler.span_cache.states[name].plan)[: step.question.end]
                result.prompt_logprobs_dict[messages.SCORES_PREFIX + name] = messages.ProbeScores(
                    torch.from_numpy(scores)
                )
        if output.kv_connector_metadata:
            result.kv_connector_output = _transferred_at_once(output.kv_connector_metadata)
        return result


def _transferred_at_once(metadata: Any) -> Any:
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
    from vllm.v1.outputs import KVConnectorOutput

    done = OffloadingWorkerMetadata(dict.fromkeys([*metadata.load_jobs, *metadata.store_jobs], 1))
    received = {job.req_id for job in metadata.load_jobs.values() if not job.sync}
    return KVConnectorOutput(finished_recving=received, kv_connector_worker_meta=done)
