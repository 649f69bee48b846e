"""A process for each mode, so that a log is rendered once and simulated on all cores."""

import contextlib
import gc
import multiprocessing
import signal
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from vllm_patches.spans.prompt import markers
from vllm_patches.traffic import weightless
from vllm_patches.traffic.simulation import MARKED, MODES, Sent

Result = tuple[list[int], Counter[str]]


class Simulators(contextlib.AbstractContextManager["Simulators"]):
    """Start them before any thread, since they are forked."""

    def __init__(self, config: Any) -> None:
        # vLLM's modules would be walked again and again, in search of garbage.
        gc.freeze()
        gc.set_threshold(100_000)
        context = multiprocessing.get_context("fork")
        self._pipes, self._processes = [], []
        for mode in MODES:
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(
                context.Process(target=_serve, args=(config, mode, theirs, self._pipes), daemon=True)
            )
            self._processes[-1].start()
            theirs.close()

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.terminate()
            process.join()

    def send(self, batch: Sequence[Sent], new_pool_tokens: int = 0) -> None:
        """With `new_pool_tokens`, to empty caches of that size. `receive` must come before the next."""
        for pipe in self._pipes:
            pipe.send((batch, new_pool_tokens))

    def receive(self) -> dict[str, Result]:
        """By mode, the tokens that each request computed, and the reasons for running exactly so far."""
        return {mode: pipe.recv() for mode, pipe in zip(MODES, self._pipes, strict=True)}


def _serve(config: Any, mode: str, pipe: Connection, parents_ends: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in parents_ends:
        end.close()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            batch, pool_tokens = pipe.recv()
            if pool_tokens:
                simulation = weightless.simulate(config, mode, pool_tokens)
            pipe.send(([simulation.send(_as_in(mode, one)) for one in batch], simulation.reasons))


def _as_in(mode: str, sent: Sent) -> Sent:
    is_kept = mode == MARKED or (mode != MODES[0] and markers.is_turned_off(sent.extra_args or {}))
    return sent if is_kept else sent._replace(extra_args=None)
