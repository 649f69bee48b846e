"""Spans of a model with multi-head latent attention, in vLLM's offloading."""

import pytest

from tests.spans.helpers import difference, engine
from tests.spans.offloading import empty_the_pool, on_disk, run_counting
from tests.spans.test_models import reference_for
from tests.spans.test_query_aware import CASE, DEBUG, chosen_by, repaired


@pytest.mark.parametrize("block_size", [16, 32], ids=["one page to a block", "two pages to a block"])
def test_latents_come_back_from_ram_and_from_disk_and_are_repaired(tiny, tmp_path, log, block_size):
    reference = reference_for(tiny("deepseek-v3"))
    with engine(tiny("deepseek-v3"), DEBUG, block_size=block_size, **on_disk(tmp_path)) as llm:
        cold, found = run_counting(llm, CASE)
        assert found == {"misses": 3}
        empty_the_pool(llm)
        warm, found = run_counting(llm, CASE)
        assert found == {"ram": 3}
        empty_the_pool(llm, and_ram=True)
        probed, found = run_counting(llm, CASE)
        assert found == {"disk": 3}
    assert difference(cold, warm) < 1e-4
    assert repaired(log, CASE) == chosen_by(reference, CASE)
    assert reference.error(probed, CASE.spans, repaired(log, CASE)) < 1e-3
