"""The processes that run the model."""
