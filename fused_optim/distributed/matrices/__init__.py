"""Brings each whole matrix to one rank, and its result back."""
