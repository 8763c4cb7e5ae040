"""Temporary."""

SHARDED_BY_HAND = (
    "its layer holds one shard as a plain tensor without marks, but Muon needs the whole matrix."
)
