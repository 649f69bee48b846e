"""What the span cache can do without. Each folder declares a `FEATURE`."""
