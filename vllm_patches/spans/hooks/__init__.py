"""The wrappers that the span cache itself needs, by the process that they run in."""
