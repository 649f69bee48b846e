"""vLLM's own example connector, as it is and with holes."""

import pytest

from tests.spans.helpers import Case, counter, difference, doc, engine, passes, text

CASE = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 12))
PLAIN = Case(CASE.tokens, [])
HOLES = [(20, 37), (90, 96), (150, 151)]


def connected(model, folder, holey=False, **options):
    from vllm.config import KVTransferConfig

    transfer = KVTransferConfig(
        kv_connector="HoleyConnector" if holey else "ExampleConnector",
        kv_connector_module_path="tests.spans.features.connectors.holey_connector" if holey else None,
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(folder), "holes": HOLES},
    )
    return engine(model, kv_transfer_config=transfer, **options)


@pytest.mark.matrix
def test_approximate_kv_never_leaves_through_the_connector(tiny, reference, tmp_path):
    with connected(tiny("llama"), tmp_path) as llm:
        assert reference.error(CASE.run(llm, 0), CASE.spans, 0) < 1e-3
        assert not list(tmp_path.iterdir())
        PLAIN.run(llm, marked=False)
        assert llm.reset_prefix_cache()
        loaded = PLAIN.run(llm, marked=False)
        assert loaded.num_cached_tokens == 208
        assert reference.error(loaded, [], 0) < 1e-3
        assert llm.reset_prefix_cache()
        assert reference.error(CASE.run(llm, 0), CASE.spans, 0) < 1e-3


@pytest.mark.parametrize(("rows", "steps"), [(16, 1), (1, 4)])
def test_holes_are_recomputed_in_one_pass_if_they_fit(tiny, reference, tmp_path, rows, steps, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.hooks.config.spare_rows.NUM_SPARE_ROWS", 0)
    with connected(tiny("llama"), tmp_path, holey=True, max_num_seqs=rows) as llm:
        PLAIN.run(llm, marked=False)
        assert llm.reset_prefix_cache()
        with passes(llm) as seen:
            output = PLAIN.run(llm, marked=False)
        assert counter(llm, "recomputed_tokens") == 24
        again = PLAIN.run(llm, marked=False)
    computed = [position for tokens in seen[:steps] for position, _ in tokens]
    assert computed == [*range(20, 37), *range(90, 96), 150, *range(208, 212)]
    assert output.num_cached_tokens == 208 - 24
    assert reference.error(output, [], 0) < 1e-3
    assert difference(output, again) < 1e-4


def test_an_engine_that_cannot_splice_loads_only_up_to_the_first_hole(tiny, tmp_path):
    with connected(tiny("dynamic-rope"), tmp_path, holey=True) as llm:
        first = PLAIN.run(llm, marked=False)
        assert llm.reset_prefix_cache()
        second = PLAIN.run(llm, marked=False)
    assert second.num_cached_tokens == 16
    assert difference(first, second) < 1e-4
