"""Keeps the optimizer's state: each parameter's entry, its formats, and checkpoints."""
