#!/bin/sh
# For a program that cannot be edited, and that uses vLLM before plugins load or with VLLM_PLUGINS restricted.
export VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE=1GiB

vllm-patches run -- python -c 'import vllm.envs; print(vllm.envs.VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE)'

# For a whole shell, service or container:
#   export PYTHONPATH="$(vllm-patches hook-path)${PYTHONPATH:+:$PYTHONPATH}"
