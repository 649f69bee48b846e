"""`vllm-patches doctor`: checks a running server from outside, with the standard library alone."""
