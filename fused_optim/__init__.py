"""Fused AdamW and Muon for PyTorch. The names exported here are the whole public interface."""

from .adamw import AdamW
from .build import build_optimizer
from .config import OptimizerConfig
from .coordinates import coordinate_check
from .description import describe
from .distributed.clipping import clip_grad_norm_
from .distributed.multi import MultiOptimizer
from .groups.mup import MuP
from .groups.nanotron import ParametrizationMethod, get_custom_lr_for_named_parameters
from .loss_scaler import DynamicLossScaler
from .muon import Muon
from .schedule import OptimizerParamScheduler
from .trainer import use_in_trainer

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
    "use_in_trainer",
]
