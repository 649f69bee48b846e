"""The span cache's ties to vLLM. The modules that hold wrappers import vLLM and torch only when called."""
