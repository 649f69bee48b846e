"""Requests on a real engine's scheduler, one at a time, with no forward pass."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.trace.prompts import Sent
from tests.spans import helpers
from vllm_patches.spans import messages
from vllm_patches.spans.planning.plan import Plan

MODES = ("stock", "marked", "discovered")
BLOCK = 16


class Replay:
    def __init__(self, llm: Any, mode: str, scores: Callable[[Plan], np.ndarray]) -> None:
        self._core, self._mode, self._scores = llm.llm_engine.engine_core.engine_core, mode, scores
        self._scheduler, self._num_sent = self._core.scheduler, 0

    def send(self, requests: Iterable[Sent]) -> list[int]:
        """The tokens that each computed before its answer began."""
        return [self._send(one) for one in requests]

    def _send(self, sent: Sent) -> int:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        markers = sent.case.markers if self._mode == "marked" and sent.case.spans else None
        params = SamplingParams(max_tokens=len(sent.answer), ignore_eos=True, extra_args=markers)
        self._num_sent += 1
        request = Request(
            str(self._num_sent), sent.case.tokens, params, None, block_hasher=self._core.request_block_hasher
        )
        self._scheduler.add_request(request)
        num_computed = 0
        while self._scheduler.has_requests():
            output = self._scheduler.schedule()
            num_computed += 0 if request.num_output_tokens else output.total_num_scheduled_tokens
            self._scheduler.update_from_output(output, self._result(output, request, sent))
        return num_computed

    def _result(self, output: Any, request: Any, sent: Sent) -> Any:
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


@contextlib.contextmanager
def replay(
    model: str, scores: Callable[[Plan], np.ndarray], mode: str, pool_tokens: int, ram_bytes: int = 0
) -> Iterator[Replay]:
    """`model` is the folder of a tiny one, whose engine is started and then never asked to compute."""
    env = {
        "VLLM_PATCHES_SPAN_CACHE": str(int(mode != "stock")),
        "VLLM_V1_SPANS_DISCOVER": str(int(mode == "discovered")),
    }
    options: dict[str, object] = {"kv_offloading_size": ram_bytes / 2**30} if ram_bytes else {}
    options |= {} if mode == "stock" else {"gap_policy_name": "query_aware"}
    options |= {"max_model_len": 12288, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
    options |= {"num_gpu_blocks_override": pool_tokens // BLOCK + 1, "async_scheduling": False}
    with helpers.engine(model, env, **options) as llm:
        yield Replay(llm, mode, scores)
