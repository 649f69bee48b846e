"""Other packages' patches, from the entry-point group `vllm_patches.patches`."""

import re
from importlib.metadata import EntryPoint, entry_points

from vllm_patches.core import imports
from vllm_patches.core.patch import Patch

GROUP = "vllm_patches.patches"


def find() -> list[EntryPoint]:
    """Sorted, so that patches on one target compose in the same order on every machine."""
    return sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value))


def name_of(point: EntryPoint) -> str:
    """What to call a patch that did not load."""
    return re.sub(r"[^a-z0-9]+", "_", point.name.lower())


def half_built_module(point: EntryPoint) -> str | None:
    """A patch module imports this package. If it did so first, it is still waiting for us to finish."""
    parts = point.value.partition(":")[0].strip().split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next(filter(imports.is_half_built, names), None)


def load(point: EntryPoint) -> Patch:
    patch = point.load()
    if not isinstance(patch, Patch):
        raise TypeError(f"it names a {type(patch).__name__}, not a Patch")
    return patch
