"""A digest of a model's weights that reads every byte, and yet takes little time.

Each tensor is laid out as a table of 64-bit words, whose rows and columns are summed where the tensor lives.
Only the sums, about a four-thousandth of the bytes, go to the host to be hashed. Integer sums do not depend
on their order, so any device gives the same. It tells trained weights apart, but can be forged.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256

import torch

from vllm_patches.spans.planning.keys import digest_of

_WORDS_PER_ROW = 8192
_BYTES_PER_ROW = 8 * _WORDS_PER_ROW


def weights_digest(tensors: Iterable[tuple[str, torch.Tensor]]) -> bytes:
    return digest_of(field for name, tensor in sorted(tensors, key=_name) for field in _fields(name, tensor))


def _name(named: tuple[str, torch.Tensor]) -> str:
    return named[0]


def _fields(name: str, tensor: torch.Tensor) -> Iterator[bytes | str]:
    yield f"{name} {str(tensor.dtype).removeprefix('torch.')} {'x'.join(map(str, tensor.shape))}"
    # In the order of memory, so that a transposed weight is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    data = tensor.detach().permute(order).reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    num_in_table = len(data) // _BYTES_PER_ROW * _BYTES_PER_ROW
    parts = [data[num_in_table:]]
    if num_in_table:
        table = data[:num_in_table].view(torch.int64).view(-1, _WORDS_PER_ROW)
        parts += [table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8)]
    yield sha256(torch.cat(parts).cpu().numpy().tobytes()).digest()
