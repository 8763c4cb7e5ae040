"""Answers questions about one tensor: its memory, its gradient, and how it is sharded."""
