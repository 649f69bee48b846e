"""Sizes as people write them."""

import re

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power)
    _UNITS[f"{_letter}b"] = 1000**_power


def parse_bytes(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *([a-z]*)", text.lower().replace("_", ""))
    if not found or found[2] not in _UNITS or ("." in found[1] and _UNITS[found[2]] == 1):
        raise ValueError("a number of bytes, or a size such as 512MiB or 1.5G")
    return float(found[1]) * _UNITS[found[2]]
