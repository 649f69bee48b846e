"""`vllm-patches spans`: loading, syncing, listing and removing a running server's documents."""
