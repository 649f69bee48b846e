"""One size for every FlashInfer attention workspace, including those that vLLM's own variable misses."""

from vllm_patches.core.patch import Patch, Target
from vllm_patches.patches.workspace_buffer import budget, buffers, errors
from vllm_patches.patches.workspace_buffer.size import SIZE

_WORKER = "vllm.v1.worker.gpu_worker"

PATCH = Patch(
    name="workspace_buffer",
    purpose="Size every FlashInfer attention workspace from one variable.",
    upstream="https://github.com/intel/auto-round/pull/1259",
    remove_when="vLLM sizes each workspace from what FlashInfer says that it needs",
    versions=">=0.10",
    tested="0.36.0",
    requires=["flashinfer"],
    default=lambda: SIZE.read() > 0,
    settings=[SIZE],
    targets=[
        *buffers.TARGETS,
        Target(
            _WORKER, "Worker.determine_available_memory", wrap=budget.keep_room, check=buffers.needs_a_size
        ),
        Target(buffers.MAIN, f"FlashInferMetadataBuilder.{buffers.GETTER}", wrap=errors.explain),
        Target(buffers.MAIN, "FlashInferMetadataBuilder.build", wrap=errors.explain),
        # Every other use of FlashInfer runs under one of these.
        *(
            Target(_WORKER, f"Worker.{method}", wrap=errors.explain, optional=True)
            for method in (
                "determine_available_memory",
                "initialize_from_config",
                "compile_or_warm_up_model",
                "execute_model",
                "execute_dummy_batch",
                "sample_tokens",
            )
        ),
    ],
)
