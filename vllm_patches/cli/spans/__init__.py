"""`vllm-patches spans`: loading, listing and removing a running server's documents."""
