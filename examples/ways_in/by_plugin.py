"""A program that never mentions the package. vLLM loads it as a plugin, here and in every engine and worker.

Usage: VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE=1GiB python by_plugin.py
"""

import vllm.envs
from vllm.plugins import load_general_plugins

if __name__ == "__main__":
    # `LLM(...)` and `vllm serve` make this call themselves, before they build any configuration.
    load_general_plugins()
    print(vllm.envs.VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE)
