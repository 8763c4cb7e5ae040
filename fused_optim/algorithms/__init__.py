"""Defines the update rules. Nothing here knows of ranks or checkpoints."""

from .adamw import AdamWAlgorithm
from .base import Algorithm
from .matrix import MatrixAlgorithm
from .muon import MuonAlgorithm
from .normuon import NorMuonAlgorithm
from .sinkhorn import SinkhornAlgorithm

__all__ = [
    "AdamWAlgorithm",
    "Algorithm",
    "MatrixAlgorithm",
    "MuonAlgorithm",
    "NorMuonAlgorithm",
    "SinkhornAlgorithm",
]
