"""`vllm-patches bench`: the span cache's speed and quality, on a model and data of the user's choice."""
