import pytest

from tests.patches.isolation import only_on, patched, release_is, stock

EXTRA = "VLLM_PATCHES_EXTRA_SPLITTING_OPS"
RIGHT, WRONG = ("::", ".") if release_is(">=0.11.1") else (".", "::")
ATTENTION = f"vllm{RIGHT}unified_attention_with_output"
MISSPELT = f"vllm{WRONG}unified_attention_with_output"
VENDOR = f"vendor{RIGHT}scan"


def configure(ops, graphs="PIECEWISE", eager=False, **options):
    from vllm.config import CompilationConfig

    from tests.patches.real_vllm import make_config

    compilation = CompilationConfig(splitting_ops=ops, cudagraph_mode=graphs, **options)
    return make_config(compilation_config=compilation, model={"enforce_eager": eager})


def settled(*args):
    return configure(*args).compilation_config.splitting_ops


def attention_ops():
    from vllm.config import CompilationConfig

    return CompilationConfig._attention_ops


def cuts(ops):
    """The ops that vLLM's own splitter gives a piece of their own, in a traced graph."""
    import torch
    from vllm.compilation.backends import split_graph

    torch.library.define("vendor::scan", "(Tensor x) -> Tensor")

    def layer(x):
        output = x + 1
        torch.ops.vllm.unified_attention_with_output(x, x, x, output, "layer")
        return torch.ops.vendor.scan(output * 2) - 1

    _, pieces = split_graph(torch.fx.symbolic_trace(layer), settled(ops))
    nodes = [node for piece in pieces if piece.is_splitting_graph for node in piece.graph.graph.nodes]
    return [str(node.target) for node in nodes if node.op == "call_function"]


def test_the_other_releases_spelling_cuts_the_graph_at_attention():
    assert stock(cuts, [MISSPELT]).value == []
    assert patched(cuts, [MISSPELT]).value == ["vllm.unified_attention_with_output"]


def test_a_vendor_op_in_the_list_does_not_displace_attention():
    assert stock(cuts, [VENDOR]).value == ["vendor.scan"]
    assert patched(cuts, [VENDOR]).value == ["vllm.unified_attention_with_output", "vendor.scan"]


@pytest.mark.parametrize("name", ["vendor::scan", "vendor.scan"])
def test_one_variable_adds_a_vendor_op_to_the_defaults(name):
    assert stock(cuts, None, **{EXTRA: name}).value == ["vllm.unified_attention_with_output"]
    assert patched(cuts, None, **{EXTRA: name}).value == ["vllm.unified_attention_with_output", "vendor.scan"]
    assert patched(settled, None, **{EXTRA: name}).value == [*stock(settled, None).value, VENDOR]


def dispatch(ops):
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    return CudagraphDispatcher(configure(ops)).compilation_config.cudagraph_mode.name


@only_on("<0.34")
@pytest.mark.parametrize("ops", [[MISSPELT], [ATTENTION]])
def test_the_piecewise_assertion_no_longer_fires(ops):
    assert "attention should be in splitting_ops" in stock(dispatch, ops).error
    assert patched(dispatch, ops).value == "PIECEWISE"


def test_the_kunlun_op_is_respelt_and_followed_by_every_attention_op_once():
    ops = patched(settled, ["vllm.unified_attention_with_output_kunlun"]).value
    assert ops == [f"{ATTENTION}_kunlun", *stock(attention_ops).value]


def settled_on_kunlun(ops):
    from tests.patches.real_vllm import BarePlatform

    BarePlatform.is_kunlun = lambda self: True
    return settled(ops)


@pytest.mark.parametrize("ops", [None, [ATTENTION]])
def test_the_kunlun_op_is_added_on_the_kunlun_platform_only(ops):
    assert f"{ATTENTION}_kunlun" in patched(settled_on_kunlun, ops).value
    assert f"{ATTENTION}_kunlun" not in patched(settled, ops).value


def test_custom_ops_and_overloads_keep_their_order_and_the_log_says_what_changed():
    outcome = patched(settled, [f"b{WRONG}op.out", f"a{RIGHT}op", MISSPELT, f"a{WRONG}op", ATTENTION])
    assert outcome.value[:3] == [f"b{RIGHT}op.out", f"a{RIGHT}op", ATTENTION]
    assert sorted(outcome.value[2:]) == sorted(stock(attention_ops).value)
    [line] = [line for line in outcome.log if "added" in line]
    assert f"respelt {MISSPELT} as {ATTENTION}" in line
    assert "removed 2 repeated" in line


@pytest.mark.parametrize(
    "arguments",
    [
        ([], "PIECEWISE"),
        ([MISSPELT], "NONE"),
        ([MISSPELT], "FULL"),
        (None, "FULL_DECODE_ONLY"),
        (None, None, True),
    ],
    ids=["empty", "no graphs", "full graphs", "full decode graphs", "eager"],
)
def test_an_empty_list_and_other_modes_are_left_alone(arguments):
    assert patched(settled, *arguments, **{EXTRA: VENDOR}).value == stock(settled, *arguments).value


def with_attention_fusion(ops):
    fusion = "fuse_attn_quant" if release_is(">=0.12") else "enable_attn_fusion"
    return configure(ops, pass_config={fusion: True}).compilation_config.splitting_ops


def test_attention_fusion_keeps_attention_in_the_graph():
    assert patched(with_attention_fusion, [VENDOR]).value == [VENDOR]


@pytest.mark.parametrize(
    ("scenario", "why"),
    [
        ((settled, None, None, True), "does not compile the model piecewise"),
        ((settled, [], "PIECEWISE"), "splitting_ops is empty"),
        ((settled, [ATTENTION], "NONE"), "cudagraph_mode NONE has no piecewise graphs"),
        ((with_attention_fusion, [ATTENTION]), "attention fusion"),
    ],
)
def test_the_status_and_one_warning_say_why_an_extra_op_has_no_effect(scenario, why):
    outcome = patched(*scenario, **{EXTRA: VENDOR})
    assert f"{EXTRA} has no effect" in outcome.status["splitting_ops"].reason
    assert [why in line for line in outcome.warnings] == [True]
    assert patched(*scenario).warnings == []


def rebuilt(ops):
    from vllm.config import VllmConfig

    first = configure(ops)
    once = list(first.compilation_config.splitting_ops)
    second = VllmConfig(model_config=first.model_config, compilation_config=first.compilation_config)
    return once, second.compilation_config.splitting_ops, ops


def test_rebuilding_the_config_changes_nothing_more_and_the_callers_list_is_untouched():
    once, twice, given = patched(rebuilt, [MISSPELT], **{EXTRA: VENDOR}).value
    assert once == twice
    assert once[:2] == [ATTENTION, VENDOR]
    assert given == [MISSPELT]


def test_only_an_op_that_does_not_exist_draws_a_warning():
    assert patched(cuts, None, **{EXTRA: "vendor::scan, vendor::scan.default"}).warnings == []
    warnings = patched(cuts, None, **{EXTRA: "vendor::scna,vendor::scan.nope"}).warnings
    assert [line.split()[4] for line in warnings] == [f"vendor{RIGHT}scna", f"{VENDOR}.nope"]


def partition(ops):
    from vllm.compilation.partition_rules import inductor_partition_rule_context

    with inductor_partition_rule_context(ops):
        return "entered"


@only_on(">=0.11.1")
def test_it_draws_the_warning_under_inductors_partitioning_too():
    outcome = patched(partition, ["vendor::scna"])
    assert outcome.value == "entered"
    assert ["no op vendor::scna" in line for line in outcome.warnings] == [True]
