"""Fused AdamW and Muon for PyTorch. The names exported here, and torchtitan's front, are public."""

from . import _old_paths  # noqa: F401
from .adamw import AdamW
from .build import build_optimizer
from .config import OptimizerConfig
from .diagnostics.coordinate_check import coordinate_check
from .diagnostics.describe import describe
from .diagnostics.plot_norms import plot_norms
from .distributed.clipping import clip_grad_norm_
from .groups.mup import MuP
from .integrations.megatron import get_megatron_optimizer
from .integrations.nanotron import ParametrizationMethod, get_custom_lr_for_named_parameters, use_in_nanotron
from .integrations.transformers import use_in_trainer
from .loss_scaler import DynamicLossScaler
from .multi import MultiOptimizer
from .muon import Muon
from .resume import load_checkpoint
from .schedule import OptimizerParamScheduler

__version__ = "0.2.0"

__all__ = [
    "AdamW",
    "DynamicLossScaler",
    "MuP",
    "MultiOptimizer",
    "Muon",
    "OptimizerConfig",
    "OptimizerParamScheduler",
    "ParametrizationMethod",
    "build_optimizer",
    "clip_grad_norm_",
    "coordinate_check",
    "describe",
    "get_custom_lr_for_named_parameters",
    "get_megatron_optimizer",
    "load_checkpoint",
    "plot_norms",
    "use_in_nanotron",
    "use_in_trainer",
]
