"""This package leads from a model to parameter groups."""
