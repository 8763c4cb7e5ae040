"""These are the aliases in the public signatures. Use them to annotate your own code."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from fused_optim_kernels.restarts import Polynomial

from .common.param_groups import Group as Group
from .common.validate import Scalar as Scalar

Model = nn.Module | Sequence[nn.Module]
Replicas = Mapping[str | Tensor, int]

OptimizerType = Literal["adamw", "adam", "muon", "lion", "ademamix"]
MuonVariant = Literal["muon", "normuon", "sinkhorn", "polora"]
ElementwiseName = Literal["adamw", "lion", "ademamix"]
BackendName = Literal["triton", "cpu", "eager"]
MasterWeights = Literal["float32", "remainder", "stochastic", "nearest"]
StateDtype = torch.dtype | Literal["float32", "fp32", "bfloat16", "bf16", "int8"]
FloatDtype = (
    torch.dtype | Literal["float64", "fp64", "float32", "fp32", "bfloat16", "bf16", "float16", "fp16"]
)
ShapeScaleName = Literal["original", "match_rms_adamw", "spectral_unclamped"]
Coefficients = Polynomial | Sequence[Polynomial] | Literal["polar_express", "degree9", "deepseek_v4"]
DecayStyle = Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
FinalDecayStyle = Literal["exponential", "linear", "cosine", "minus_sqrt"]
IncreaseStyle = Literal["constant", "linear", "cosine"]
