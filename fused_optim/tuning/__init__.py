"""Chooses each shape's Newton-Schulz method by timing it on the user's GPU, once."""
