"""The parts of the workspace_buffer patch."""
