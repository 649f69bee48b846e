"""Pure decisions: plans, keys, gap policies and the proposal for one step. No vLLM, and no torch."""
