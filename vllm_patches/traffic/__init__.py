"""A log of requests: reading it, and working out what the span cache would make of it."""
