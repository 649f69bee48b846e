"""The patches that ship with the package, one file each."""

from vllm_patches.core.patch import Patch

BUILT_IN: tuple[Patch, ...] = ()
