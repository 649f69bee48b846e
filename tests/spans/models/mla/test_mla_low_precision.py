"""Multi-head latent attention in the number formats that a GPU's kernels have. float32 is not among them."""

import pytest

from tests.spans.helpers import Case, counter, doc, engine, run_all, text
from tests.spans.test_models import reference_for
from tests.spans.test_query_aware import CASE


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}], ids=str
)
def test_in_low_precision_it_is_as_close_to_the_reference_as_stock_is_to_its_own(tiny, options):
    reference = reference_for(tiny("deepseek-v3"))
    cases = [Case.of(text(i, 23), doc((i, 1), 100), doc((i, 2), 77), text(i, 9)) for i in range(12)]
    with engine(tiny("deepseek-v3"), block_size=None, **options) as llm:
        spliced = run_all(llm, cases, 0, max_tokens=1)
        # Stock reads no cache for a prompt in one piece. So the end of each is computed after the rest.
        run_all(llm, [Case(case.tokens[:-1], []) for case in cases], marked=False, max_tokens=1)
        stock = run_all(llm, cases, marked=False, max_tokens=1)
        CASE.run(llm)
        assert [counter(llm, name) for name in ("fallbacks", "failed_probes", "probed_tokens")] == [0, 0, 46]
    rounding = sum(reference.error(output, [], 0) for output in stock)
    error = sum(reference.error(output, case.spans, 0) for output, case in zip(spliced, cases, strict=True))
    # Spliced keys are rounded twice.
    assert error < 2 * rounding
    assert error < sum(reference.error(output, [], 0) for output in spliced)
