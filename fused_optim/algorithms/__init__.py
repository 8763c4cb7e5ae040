"""Defines the update rules. Nothing here knows of ranks or checkpoints."""
