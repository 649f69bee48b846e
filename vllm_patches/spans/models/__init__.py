"""What only some kinds of model or engine need. Each folder declares a `FEATURE`."""
