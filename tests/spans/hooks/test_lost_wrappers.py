"""Each wrapper is taken away in turn, as another add-on would. No answer may be wrong or go unremarked."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from unittest import mock

import pytest

import vllm_patches
from tests.spans.helpers import Case, counter, doc, engine, scheduler_of, text
from vllm_patches.core import guards
from vllm_patches.spans.hooks import targets

CASE = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 9))
STRICT = {"VLLM_PATCHES_STRICT": "1"}
VLLM = guards.vllm_version()
# Some targets are only in some releases.
BY_NAME = {
    target.attribute: target
    for target in (*targets.IN_FRONT_END, *targets.IN_ENGINE, *targets.IN_WORKERS)
    if guards.is_declared_for(target, VLLM)
}
# Without this one there is no counter.
UNCOUNTED = ("StatLoggerManager.__init__",)


@pytest.fixture(scope="module", autouse=True)
def every_module(real_vllm):
    for target in BY_NAME.values():
        importlib.import_module(target.module)


def owner_and_stock(name):
    class_name, method = name.split(".")
    owner = pkgutil.resolve_name(f"{BY_NAME[name].module}:{class_name}")
    found = vars(owner)[method]
    stock = inspect.unwrap(getattr(found, "__func__", found))
    if name == "GPUModelRunner.execute_model":
        import torch

        stock = torch.inference_mode()(stock)
    return owner, method, type(found)(stock) if isinstance(found, staticmethod | classmethod) else stock


def taken_away(name):
    return mock.patch.object(*owner_and_stock(name))


def warnings(log):
    return [line for line in log if line.startswith("WARNING")]


def assert_exact_with_one_warning(llm, name, reference, log):
    before = counter(llm, "fallbacks", reason="wrapper_lost")
    assert reference.error(CASE.run(llm), [], 0) < 1e-3
    assert reference.error(CASE.run(llm, salt="again"), [], 0) < 1e-3
    (warning,) = warnings(log)
    assert name in warning
    assert name in UNCOUNTED or counter(llm, "fallbacks", reason="wrapper_lost") == before + 2
    assert [record.state for record in vllm_patches.status() if record.name == "span_cache"] == ["failed"]


@pytest.mark.parametrize("name", BY_NAME)
def test_a_wrapper_replaced_before_the_start(tiny, reference, log, name):
    with taken_away(name), engine(tiny("llama"), additional_config={}) as llm:
        assert_exact_with_one_warning(llm, name, reference, log)


@pytest.mark.parametrize(
    "name",
    [
        "OutputProcessor.process_outputs",
        "Scheduler.add_request",
        "Scheduler.schedule",
        "KVCacheManager.allocate_slots",
        pytest.param("GPUModelRunner.update_requests", marks=pytest.mark.matrix),
        "GPUModelRunner.execute_model",
    ],
)
def test_a_wrapper_replaced_after_the_start(tiny, reference, log, name):
    with engine(tiny("llama")) as llm:
        assert reference.error(CASE.run(llm), CASE.spans) < 1e-3
        with taken_away(name):
            assert_exact_with_one_warning(llm, name, reference, log)


IN_A_STEP = [
    "Scheduler.schedule",
    next(name for name, target in BY_NAME.items() if target.wrap.endswith(":size_step")),
    "Scheduler._update_after_schedule",
    "Scheduler._free_request",
    "KVCacheManager.allocate_slots",
    "GPUModelRunner.update_requests",
    "RequestState.add_request",
]


def test_a_request_that_is_under_way_when_wrappers_are_replaced_ends_right(tiny, reference, log):
    with engine(tiny("llama"), max_num_batched_tokens=32) as llm, contextlib.ExitStack() as add_on:
        core, finished = llm.llm_engine, []
        core.add_request("early", {"prompt_token_ids": CASE.tokens}, CASE.params())
        for name in reversed(IN_A_STEP):
            core.step()
            add_on.enter_context(taken_away(name))
        while core.has_unfinished_requests():
            finished += [output for output in core.step() if output.finished]
        assert llm.reset_prefix_cache(), "a block is still held"
    assert reference.error(finished[0], CASE.spans) < 1e-3
    assert len(warnings(log)) == 1


def test_a_step_whose_rows_were_not_laid_out_is_never_computed(tiny):
    with engine(tiny("llama"), max_num_batched_tokens=32) as llm:
        llm.llm_engine.add_request("early", {"prompt_token_ids": CASE.tokens}, CASE.params())
        llm.llm_engine.step()
        with (
            taken_away("GPUModelRunner.execute_model"),
            pytest.raises(RuntimeError, match=r"cannot be computed correctly.*GPUModelRunner\.execute_model"),
        ):
            llm.llm_engine.step()


@pytest.mark.parametrize("name", ["Scheduler._update_after_schedule", "Scheduler.get_kv_connector"])
def test_a_subclass_that_bypasses_a_wrapper(tiny, reference, log, name):
    owner, method, stock = owner_and_stock(name)
    with engine(tiny("llama"), scheduler_cls=type("Vendors", (owner,), {method: stock})) as llm:
        assert_exact_with_one_warning(llm, name, reference, log)


def test_a_replacement_that_holds_our_wrapper_but_skips_it_is_caught_by_running(tiny, reference, log):
    owner, method, _ = owner_and_stock("GPUModelRunner.update_requests")
    ours = getattr(owner, method)

    @functools.wraps(ours)
    def skips(self, scheduler_output):
        ours.__wrapped__(self, scheduler_output)

    with mock.patch.object(owner, method, skips), engine(tiny("llama")) as llm:
        assert_exact_with_one_warning(llm, "GPUModelRunner.update_requests", reference, log)


def test_add_ons_and_subclasses_that_call_through_cost_nothing(tiny, reference, log):
    from vllm.v1.core.sched.scheduler import Scheduler

    calls = set()

    class Polite(Scheduler):
        def schedule(self, *args, **kwargs):
            calls.add("subclass")
            return super().schedule(*args, **kwargs)

    def around(name):
        owner, method, _ = owner_and_stock(name)
        inner = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *a, **k: calls.add(name) or inner(*a, **k))

    names = [*IN_A_STEP, "InputProcessor.process_inputs", "GPUModelRunner.execute_model"]
    with contextlib.ExitStack() as add_on:
        for name in names:
            add_on.enter_context(around(name))
        with engine(tiny("llama"), STRICT, scheduler_cls=Polite) as llm:
            assert reference.error(CASE.run(llm), CASE.spans) < 1e-3
    assert (calls, warnings(log)) == ({"subclass", *names}, [])


@pytest.mark.parametrize("name", ["EngineCore._initialize_kv_caches", "GPUModelRunner.update_requests"])
def test_strict_mode_refuses_to_start(tiny, name):
    with (
        taken_away(name),
        pytest.raises(RuntimeError, match=f"STRICT.*{name}"),
        engine(tiny("llama"), STRICT),
    ):
        pass


def test_strict_mode_stops_a_running_engine(tiny):
    name = "GPUModelRunner.update_requests"
    with engine(tiny("llama"), STRICT) as llm, taken_away(name), pytest.raises(RuntimeError, match=name):
        CASE.run(llm)


def test_a_wrapper_replaced_in_one_of_two_worker_processes(tiny, reference, log):
    def replace(worker):
        import inspect

        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        if worker.rank == 1:
            GPUModelRunner.update_requests = inspect.unwrap(GPUModelRunner.update_requests)

    with engine(tiny("llama"), tensor_parallel_size=2) as llm:
        llm.collective_rpc(replace)
        assert_exact_with_one_warning(llm, "GPUModelRunner.update_requests", reference, log)


def test_an_engine_without_the_span_cache_is_logged_and_counted_by_the_front_end(tiny, reference, log):
    def switch_off(worker):
        import vllm_patches

        vllm_patches.revert_all()

    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with engine(tiny("llama"), variables) as llm:
        llm.collective_rpc(switch_off)
        CASE.run(llm, marked=False)
        assert (counter(llm, "fallbacks"), warnings(log)) == (0, [])
        assert all(reference.error(CASE.run(llm), [], 0) < 1e-3 for _ in range(2))
        assert counter(llm, "fallbacks", reason="engine_unpatched") == 2
    (warning,) = warnings(log)
    assert "an engine that does not have the span cache" in warning


def test_a_vllm_without_an_attribute_that_we_rely_on_runs_exactly_and_names_it(tiny, reference, log):
    from vllm.v1.core.sched.scheduler import Scheduler

    class Renamed(Scheduler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            del self.deferred_frees

    with engine(tiny("llama"), scheduler_cls=Renamed) as llm:
        scheduler_of(llm).deferred_frees = []
        assert reference.error(CASE.run(llm), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="incompatible_vllm") == 1
    (warning,) = warnings(log)
    assert "Renamed.deferred_frees" in warning
