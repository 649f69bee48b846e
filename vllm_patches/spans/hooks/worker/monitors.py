"""vLLM's monitors of serving: `--jit-monitor-mode` for compilation, `VLLM_GPU_SYNC_CHECK` for waits on a GPU.

A worker arms both when its warm-up ends. The self-check is warm-up too, but has to come later, since the KV
cache gets its final size and views only after that.
"""

import contextlib
import sys
from collections.abc import Iterator

from vllm_patches.core.temporarily import replaced


@contextlib.contextmanager
def paused() -> Iterator[None]:
    from vllm.utils import gpu_sync_debug, jit_monitor

    with contextlib.ExitStack() as stack:
        stack.enter_context(gpu_sync_debug.gpu_sync_allowed())
        # The monitor has no off switch, but its hooks on all compilers report through this one function.
        if hasattr(jit_monitor, "_handle_jit_event"):
            stack.enter_context(replaced(jit_monitor, _handle_jit_event=lambda *args, **kwargs: None))
        # It also makes Triton print whenever it tunes a kernel.
        if knobs := sys.modules.get("triton.knobs"):
            stack.enter_context(replaced(knobs.autotuning, print=False))
        yield
