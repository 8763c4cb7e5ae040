"""These are fused AdamW and Muon for PyTorch. This list, `types` and the documented plugins are public."""

from . import _old_pickles, integrations, types  # noqa: F401
from .adamw import AdamW, AdamWOptions
from .ademamix import AdEMAMix
from .adopt import adopt_state
from .diagnostics.coordinate_check import CoordinateCheck, coordinate_check
from .diagnostics.describe import describe
from .diagnostics.plot_norms import plot_norms
from .distributed.clipping import clip_grad_norm_
from .distributed.parallelism import RankOptions
from .engine.norms import Norms, ParamNorms
from .fusing import RuleOptimizer, RuleOptions, fuse
from .groups.mup import MuP
from .integrations.accelerate import use_in_accelerate
from .integrations.megatron import MegatronOptimizer, get_megatron_optimizer
from .integrations.nanotron import ParametrizationMethod, get_custom_lr_for_named_parameters, use_in_nanotron
from .integrations.timm import use_in_timm
from .integrations.trainer_norms import log_norms
from .integrations.transformers import use_in_trainer
from .integrations.veomni import BuildOptions, ConfigOptions, TrainerOptions, build_optimizer
from .integrations.verl import OptimizerConfig
from .lion import Lion
from .loss_scaler import DynamicLossScaler, LossScalerOptions
from .multi import MultiOptimizer
from .muon import Muon, MuonOptions
from .optimizer import FusedOptimizer
from .resume import load_checkpoint
from .schedule import OptimizerParamScheduler

__version__ = "0.2.0"

__all__ = [  # noqa: RUF022
    "AdamW", "Muon", "Lion", "AdEMAMix", "fuse",
    "MuP", "MultiOptimizer", "OptimizerParamScheduler", "DynamicLossScaler",
    "clip_grad_norm_", "load_checkpoint", "adopt_state", "describe", "plot_norms", "coordinate_check",
    # For frameworks
    "use_in_trainer", "use_in_accelerate", "use_in_timm", "log_norms",
    "build_optimizer", "OptimizerConfig", "get_megatron_optimizer",
    "use_in_nanotron", "get_custom_lr_for_named_parameters", "ParametrizationMethod",
    # The types of results, and of keyword options
    "FusedOptimizer", "RuleOptimizer", "MegatronOptimizer", "CoordinateCheck", "Norms", "ParamNorms",
    "AdamWOptions", "MuonOptions", "BuildOptions", "TrainerOptions", "ConfigOptions", "RankOptions",
    "RuleOptions", "LossScalerOptions",
]  # fmt: skip
