"""Import the package before vLLM. With no GPU, set VLLM_PATCHES_CPU_PLATFORM=1.

Usage: python by_import.py [MODEL]
"""

import sys

import vllm_patches


def show(title: str) -> None:
    print(title, {record.name: record.state for record in vllm_patches.status()})


if __name__ == "__main__":
    show("Before vLLM is imported:")

    from vllm import LLM, SamplingParams

    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = LLM(model, dtype="float32", enforce_eager=True, max_model_len=128, kv_cache_memory_bytes=2**26)
    [answer] = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=4))
    print("Answer:", answer.outputs[0].text)
    # The engine and its workers have a status of their own, which they log.
    show("In this process:")
