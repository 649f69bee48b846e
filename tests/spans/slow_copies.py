"""Makes the CPU platform's offloading copies end late, as a GPU's may. Otherwise races hide."""

import contextlib
from importlib.util import find_spec
from unittest import mock


class Copies:
    """A copy takes place when it is waited for, or has been asked about `delay` times."""

    def __init__(self, delay):
        self.delay, self.fails, self.num_loads = delay, False, 0


class _LateEvent:
    def __init__(self, copies, copy, earlier):
        self._copies, self._copy, self._earlier, self._num_queries = copies, copy, earlier, 0

    def query(self):
        self._num_queries += 1
        if self._num_queries > self._copies.delay:
            self.synchronize()
        return self._copy is None

    def synchronize(self):
        for event in self._earlier:
            event.synchronize()
        if self._copy:
            self._copy()
        self._copy, self._earlier = None, []


def slow_copies(delay):
    """For an engine in this process."""
    has_runtimes = find_spec("vllm.v1.kv_offload.cpu.platforms")
    return (_slow_streams if has_runtimes else _slow_handlers)(Copies(delay))


@contextlib.contextmanager
def _slow_streams(copies):
    from vllm_patches_cpu.copy_runtime import MemoryStream

    copy_now, ended = MemoryStream.submit, _LateEvent(copies, None, [])

    def event_of(stream):
        return vars(stream).get("event", ended)

    def wait_for(stream, previous):
        stream.earlier = [event_of(previous)]

    def submit(stream, batch, num_ops):
        copies.num_loads += not stream.device_to_cpu
        if copies.fails and not stream.device_to_cpu:
            raise RuntimeError("the copy failed")
        earlier = vars(stream).pop("earlier", [])
        stream.event = _LateEvent(copies, lambda: copy_now(stream, batch, num_ops), earlier)

    def synchronize(stream):
        event_of(stream).synchronize()

    with mock.patch.multiple(
        MemoryStream,
        submit=submit,
        wait_for=wait_for,
        done=lambda stream: event_of(stream).query(),
        synchronize=synchronize,
        make_compute_wait=synchronize,
    ):
        yield copies


@contextlib.contextmanager
def _slow_handlers(copies):
    """Before vLLM 0.36."""
    from vllm.v1.kv_offload.cpu.gpu_worker import SingleDirectionOffloadingHandler as Handler

    from vllm_patches_cpu.offloading import copy_blocks

    original = Handler.transfer_async

    def transfer_async(handler, job_id, *args, **kwargs):
        put_off = []

        def swap(*addresses, **_):
            if copies.fails and not handler.gpu_to_cpu:
                raise RuntimeError("the copy failed")
            put_off.append(addresses)

        copies.num_loads += not handler.gpu_to_cpu
        handler._event_pool.clear()
        with mock.patch.object(handler, "_swap_blocks_batch", swap):
            result = original(handler, job_id, *args, **kwargs)
        *earlier, transfer = handler._transfers
        late = _LateEvent(
            copies, lambda: [copy_blocks(*one) for one in put_off], [one.end_event for one in earlier]
        )
        transfer.end_event = handler._transfer_events[job_id] = late
        return result

    with mock.patch.object(Handler, "transfer_async", transfer_async):
        yield copies
