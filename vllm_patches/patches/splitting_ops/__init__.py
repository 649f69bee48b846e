"""Makes `splitting_ops` mean what it says on the installed release, in piecewise CUDA graph modes."""

from vllm_patches.core.patch import Patch, Target
from vllm_patches.patches.splitting_ops import breakable, compiled
from vllm_patches.patches.splitting_ops.ops import EXTRA_OPS

PATCH = Patch(
    name="splitting_ops",
    purpose="Respell and complete splitting_ops, so that piecewise graphs are cut at attention.",
    upstream="https://github.com/baidu/vLLM-Kunlun/pull/329",
    remove_when="vLLM takes both spellings, and lets a list add to its defaults",
    versions=">=0.10.1",
    tested="0.36.0",
    settings=[EXTRA_OPS],
    targets=[
        Target(
            "vllm.config.compilation",
            "CompilationConfig.set_splitting_ops_for_v1",
            wrap=compiled.complete_list,
        ),
        Target("vllm.compilation.backends", "split_graph", wrap=compiled.check_names, optional=True),
        Target(
            "vllm.compilation.partition_rules",
            "inductor_partition_rule_context",
            wrap=compiled.check_names,
            versions=">=0.11.1",
            optional=True,
        ),
        Target(
            "vllm.compilation.breakable_cudagraph",
            "BreakableCUDAGraphWrapper._capture",
            wrap=breakable.capture_with_breaks,
            versions=">=0.22",
        ),
    ],
)
