"""Engine process: the stored spans, in blocks of vLLM's own pool."""
