"""Making vLLM's own code allocate workspaces of the size that was set."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from vllm_patches.core.patch import Undo
from vllm_patches.patches.workspace_buffer.size import MIB, SIZE

VLLM_VARIABLE = "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
OLD_CONSTANT = "FLASHINFER_WORKSPACE_BUFFER_SIZE"

_largest_main_buffer = 0


def largest_main_buffer() -> int:
    return _largest_main_buffer


def stock_size() -> int:
    """What the main buffer would take without this patch, before vLLM's estimate."""
    getter = sys.modules["vllm.envs"].environment_variables.get(VLLM_VARIABLE)
    return getattr(getter, "stock", getter)() if getter else 256 * MIB


def raise_constant(stock: int) -> int:
    return max(stock, SIZE.read())


def raise_tensor(stock: Any) -> Any:
    return stock if stock.nbytes >= SIZE.read() else stock.new_zeros(SIZE.read() // stock.element_size())


def raise_result(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return raise_constant(original(*args, **kwargs))


def raise_vllm_variable(getters: dict[str, Callable[[], Any]]) -> Undo:
    """Through the getter and not the environment, where it would override sizes that vLLM computes."""
    stock = getters[VLLM_VARIABLE]

    def raised() -> int:
        return raise_constant(stock())

    def use(getter: Callable[[], int]) -> None:
        getters[VLLM_VARIABLE] = getter
        getattr(sys.modules["vllm.envs"].__getattr__, "cache_clear", lambda: None)()

    raised.stock = stock  # type: ignore[attr-defined]
    use(raised)
    return lambda: use(stock)


def set_main_buffer(original: Callable[[Any], Any], owner: Any) -> Any:
    """Only the main buffer may shrink. Others read the same variable, so it changes for this call alone."""
    global _largest_main_buffer
    if owner._workspace_buffer is not None:
        return original(owner)
    backend = sys.modules[original.__module__]
    module, name = (
        (backend, OLD_CONSTANT) if hasattr(backend, OLD_CONSTANT) else (backend.envs, VLLM_VARIABLE)
    )
    with _shadowed(module, name, SIZE.read()):
        buffer = original(owner)
    _largest_main_buffer = max(_largest_main_buffer, buffer.nbytes)
    return buffer


def raise_cached_tensor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a size that is a bare literal. The first call grows it, before any kernel has its address."""
    tensor = original(*args, **kwargs)
    return tensor if tensor.nbytes >= SIZE.read() else tensor.resize_(SIZE.read())


def raise_cudnn_workspace(original: Callable[..., None], builder: Any, *args: Any, **kwargs: Any) -> None:
    original(builder, *args, **kwargs)
    if hasattr(builder, "cudnn_workspace"):
        builder.cudnn_workspace = raise_tensor(builder.cudnn_workspace)


def raise_step5_workspace(original: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any) -> None:
    original(adapter, *args, **kwargs)
    if adapter._workspace.nbytes < SIZE.read():
        adapter._workspace = raise_tensor(adapter._workspace)
        attention = adapter._attention
        attention.reset_workspace_buffer(adapter._workspace, attention._int_workspace_buffer)


@contextlib.contextmanager
def _shadowed(module: Any, name: str, value: int) -> Iterator[None]:
    namespace = vars(module)
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        del namespace[name]
        namespace.update(before)
