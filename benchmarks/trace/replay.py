"""The simulation of `vllm-patches estimate`, with a real model's scores, and with offloading if asked."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.trace.prompts import Sent
from tests.spans import helpers
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.traffic import simulation, weightless
from vllm_patches.traffic.simulation import DISCOVERED, MARKED, STOCK, Simulation

MAX_MODEL_LEN = 12288


class Replay:
    """`model` is the folder of a tiny one. Only offloading starts its engine, which never computes."""

    def __init__(self, model: str, scores: Callable[[Plan], np.ndarray]) -> None:
        self._model, self._scores = model, scores
        self._config = weightless.configure(model, {"max_model_len": MAX_MODEL_LEN})

    def computed(
        self, mode: str, requests: Iterable[Sent], pool_tokens: int, ram_bytes: int = 0, **xargs: int
    ) -> list[int]:
        """The tokens that each computed before its answer began, from an empty cache.

        `xargs` go with each request's markers.
        """
        send = functools.partial(_send, mode, requests, xargs)
        if not ram_bytes:
            return send(weightless.simulate(self._config, mode, pool_tokens, self._scores))
        env = {
            "VLLM_PATCHES_SPAN_CACHE": str(int(mode != STOCK)),
            "VLLM_V1_SPANS_DISCOVER": str(int(mode == DISCOVERED)),
        }
        options: dict[str, object] = {} if mode == STOCK else {"gap_policy_name": "query_aware"}
        options |= {"max_model_len": MAX_MODEL_LEN, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
        options |= {
            "num_gpu_blocks_override": pool_tokens // weightless.BLOCK_SIZE + 1,
            "async_scheduling": False,
        }
        with helpers.engine(self._model, env, kv_offloading_size=ram_bytes / 2**30, **options) as llm:
            core = llm.llm_engine.engine_core.engine_core
            return send(Simulation(core.scheduler, core.request_block_hasher, self._scores))


def _send(mode: str, requests: Iterable[Sent], xargs: dict[str, int], to: Simulation) -> list[int]:
    return [
        to.send(
            simulation.Sent(
                case.tokens, case.markers | xargs if mode == MARKED and case.spans else None, None, answer
            )
        )
        for case, answer in requests
    ]
