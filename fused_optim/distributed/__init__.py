"""Stepping parameters that lie on many ranks. docs/sharding.md describes the whole."""
