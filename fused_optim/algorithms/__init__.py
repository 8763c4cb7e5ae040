"""Defines the update rules. Nothing here knows of ranks or checkpoints."""

from .adamw import AdamWAlgorithm as AdamWAlgorithm
from .base import Algorithm as Algorithm
from .matrix import MatrixAlgorithm as MatrixAlgorithm
from .muon import MuonAlgorithm as MuonAlgorithm
from .normuon import NorMuonAlgorithm as NorMuonAlgorithm
from .polora import PoloraAlgorithm as PoloraAlgorithm
from .sinkhorn import SinkhornAlgorithm as SinkhornAlgorithm
