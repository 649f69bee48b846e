"""`vllm-patches replay`: a log's requests on a running server, with spans and without."""
