"""Launches a NumPy function in place of a Triton kernel that has the same parameters."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Array = np.typing.NDArray[Any]


class LeftToInterpreter(Exception):
    """A stand-in raises this, before it writes anything, for a launch of a kind that it does not handle."""


class StandIn:
    """Launched as a kernel is: `kernel[grid](...)`. The function gets the grid, then the kernel's arguments.

    A kernel sees a tensor as a pointer to its first element, so the function sees a flat array from there on.
    """

    def __init__(self, function: Callable[..., None], kernel: Any) -> None:
        self.function, self.kernel = function, kernel
        self._parameters = inspect.signature(kernel.fn).parameters

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        if 0 in grid:
            return
        by_name = list(self._parameters.values())[len(args) :]
        values = [*args, *(kwargs.get(parameter.name, parameter.default) for parameter in by_name)]
        try:
            self.function(grid, *(_flat(x) if isinstance(x, torch.Tensor) else x for x in values))
        except LeftToInterpreter:
            self.kernel[grid](*args, **kwargs)


def where_it_fits(function: Callable[..., None], kernel: Any) -> Any:
    """The kernel itself in a release that gives it other parameters. Case and "_ptr" are ignored.

    The function's parameters with defaults are those that older releases lack.
    """
    _, *ours = inspect.signature(function).parameters.values()
    theirs = [name.lower().removesuffix("_ptr") for name in inspect.signature(kernel.fn).parameters]
    names = [one.name for one in ours if one.default is one.empty or one.name in theirs]
    return StandIn(function, kernel) if names == theirs else kernel


def table_at(address: int, rows: int, stride: int) -> Array:
    """The first rows of a block table. Kernels get these tables as a tensor of their addresses."""
    cells = (ctypes.c_char * (int(rows) * int(stride) * 4)).from_address(int(address))
    return np.ndarray((rows, stride), np.int32, memoryview(cells))


def _flat(tensor: torch.Tensor) -> Array:
    size = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    return tensor.as_strided((size,), (1,)).numpy()
