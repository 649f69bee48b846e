"""python without_each.py MODEL FOLDER...: in each copy of the package, prints how many tokens were reused."""

import multiprocessing
import os
import sys


def count_reused_tokens(model, folder):
    sys.path.insert(0, folder)
    import vllm_patches
    from tests.spans.helpers import Case, doc, engine, text
    from vllm_patches.spans.feature_list import FEATURES

    assert vllm_patches.__file__.startswith(folder)
    with engine(model) as llm:
        Case.of(text(0, 9), doc(1, 120), doc(2, 120), text(3, 9)).run(llm)
        output = Case.of(text(4, 7), doc(2, 120), doc(1, 120), text(5, 9)).run(llm)
    print("\nreused", os.path.basename(folder), len(FEATURES), output.num_cached_tokens, flush=True)


if __name__ == "__main__":
    # Once for all the copies, since this takes far longer than an engine's start. None of it loads plugins.
    import vllm.entrypoints.llm
    import vllm.model_executor.models.llama
    import vllm.v1.engine.core
    import vllm.v1.worker.gpu.model_runner  # noqa: F401

    assert "vllm_patches" not in sys.modules
    for copy in sys.argv[2:]:
        process = multiprocessing.get_context("fork").Process(
            target=count_reused_tokens, args=(sys.argv[1], copy)
        )
        process.start()
        process.join()
