"""The size setting, and sizes as people write them."""

import re

from vllm_patches.core.settings import Setting

KIB, MIB, GIB = 2**10, 2**20, 2**30
# Smaller sizes are refused: whoever writes 512 almost certainly meant 512MiB.
SMALLEST, LARGEST = 64 * KIB, 64 * GIB

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmg", start=1):
    _UNITS |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power)
    _UNITS[f"{_letter}b"] = 1000**_power


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *([a-z]*)", text.lower().replace("_", ""))
    if not found or found[2] not in _UNITS or ("." in found[1] and _UNITS[found[2]] == 1):
        raise ValueError("a number of bytes, or a size such as 512MiB or 1.5G")
    size = float(found[1]) * _UNITS[found[2]]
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
