"""vLLM's offloading saves a finished request's blocks after they are freed. Spans must not get into those."""

import pytest

from tests.spans.helpers import Case, doc, engine, text
from tests.spans.slow_copies import slow_copies

OPTIONS = {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 26, "max_model_len": 320}


@pytest.mark.parametrize("is_stored", [False, True], ids=["computed", "spliced"])
def test_promise_2_span_kv_is_never_saved_as_an_exact_requests(tiny, reference, is_stored):
    # The pool has 25 blocks, and the plain prompt takes 15. The spliced one takes 8, and its source 7.
    plain = Case(text(9, 16 * 14 + 1), [])
    first, second = (Case.of(text(seed, 5), doc(1, 100), text(5, 12)) for seed in (2, 3))
    with engine(tiny("llama"), **OPTIONS) as llm, slow_copies(0) as copies:
        if is_stored:
            # Twice, or the full pool would drop it first.
            first.run(llm, 0), Case.of(text(4, 5), doc(1, 100), text(5, 12)).run(llm, 0)
        copies.delay = 10**6
        plain.run(llm, marked=False, max_tokens=1)
        spliced = second.run(llm, 0)
        copies.delay = 0
        assert llm.reset_prefix_cache()
        loaded = plain.run(llm, marked=False)
    assert (spliced.num_cached_tokens, loaded.num_cached_tokens) == (100 * is_stored, 16 * 14)
    assert reference.error(loaded, [], 0) < 1e-3
    assert reference.error(spliced, second.spans, 0) < 1e-3
