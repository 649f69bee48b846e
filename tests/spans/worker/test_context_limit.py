from unittest import mock

import pytest

from vllm_patches.spans.worker.context_limit import max_context_tokens

MIB = 1 << 20


def test_50_spans_in_64k_tokens_get_3_rows_a_step_however_much_is_free():
    assert max_context_tokens(8000 * MIB, 4096, 16, 256) // 65536 == 3
    assert max_context_tokens(80_000 * MIB, 4096, 16, 256) // 65536 == 3


def test_a_full_device_allows_no_extra_rows():
    assert max_context_tokens(8 * MIB, 4096, 16, 256) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("real_vllm")
@pytest.mark.parametrize("page_size", [16, 128])
def test_what_vllm_allocates_at_the_limit_fits_and_is_not_far_under(page_size):
    import torch
    from vllm.v1.attention.backends import flashinfer

    limit, allocated = max_context_tokens(1000 * MIB, 4096, page_size, 64), []
    cache = torch.empty(1, 2, 8, page_size, 128, dtype=torch.uint8, device="meta")
    with mock.patch.object(flashinfer, "_trtllm_prefill_attn_kvfp8_dequant"):
        for rows in range(1, 65):
            tables = torch.empty(rows, -(-(limit // rows) // page_size), device="meta")
            copy, _ = flashinfer.trtllm_prefill_attn_kvfp8_dequant(cache, tables, 1, 1, torch.bfloat16)
            allocated.append(copy.nbytes)
    assert 450 * MIB < min(allocated) <= max(allocated) <= 500 * MIB
