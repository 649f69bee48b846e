"""Worker processes: tensors. Cache layouts, RoPE, and the splice in torch and in Triton."""
