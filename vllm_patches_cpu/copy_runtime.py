"""The device runtime through which vLLM's KV offloading copies, from release 0.36 on."""

import time

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities

from vllm_patches_cpu.offloading import copy_blocks


class MemoryStream(CopyStream):
    """A copy has ended when `submit` returns, so there is never anything to wait for."""

    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu, self._seconds = device_to_cpu, 0.0

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        start = time.perf_counter()
        copy_blocks(batch.src_ptrs[:num_ops], batch.dst_ptrs[:num_ops], batch.sizes[:num_ops])
        self._seconds = time.perf_counter() - start

    def done(self) -> bool:
        return True

    def elapsed_seconds(self) -> float:
        return self._seconds

    def synchronize(self) -> None: ...
    def wait_for(self, previous: CopyStream) -> None: ...
    def wait_for_compute(self) -> None: ...
    def make_compute_wait(self) -> None: ...
    def abort(self) -> None: ...


class MemoryEngine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return MemoryStream(self.device_to_cpu)

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*(np.empty(num_ops, kind) for kind in (np.uint64, np.uint64, np.int64)))


class MemoryRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: object) -> CopyEngine:
        return MemoryEngine(device_to_cpu)
