"""The size setting."""

from vllm_patches.core.settings import Setting
from vllm_patches.core.sizes import parse_bytes

KIB, MIB, GIB = 2**10, 2**20, 2**30
# Smaller sizes are refused: whoever writes 512 almost certainly meant 512MiB.
SMALLEST, LARGEST = 64 * KIB, 64 * GIB


def parse_size(text: str) -> int:
    size = parse_bytes(text)
    if size and not SMALLEST <= size <= LARGEST:
        raise ValueError("0 (off), or a size from 64KiB to 64GiB; a number without a unit counts bytes")
    return round(size)


def format_size(size: int) -> str:
    """Exact, and in a form that `parse_size` takes."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit}{name}"
    return str(size)


SIZE = Setting("VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE", parse_size, 0)
