"""The defaults of each entry point stand side by side here. Each follows the library that it replaces."""

from typing import NamedTuple

from .types import MasterWeights


class Preset(NamedTuple):
    """These are the defaults that differ between entry points, or might."""

    lr: float
    weight_decay: float
    betas: tuple[float, float]  # AdamW's, as is `eps`
    eps: float
    decay_vectors: bool
    max_grad_norm: float | None
    master_weights: MasterWeights | None
    splits_over_ddp: bool  # whether Muon divides its work among the ranks of a model's DDP wrapper
    has_multipliers: bool  # whether groups have an `lr_mult` and a `wd_mult` even where nothing is scaled


# fmt: off
#                lr    decay  betas         eps   vectors  clip  masters    DDP    multipliers
ADAMW   = Preset(1e-3, 0.01,  (0.9, 0.999), 1e-8, True,    None, None,      False, False)  # AdamW
MUON    = Preset(1e-3, 0.1,   (0.9, 0.95),  1e-8, True,    None, None,      False, False)  # Muon
BUILDER = Preset(1e-3, 0.01,  (0.9, 0.95),  1e-8, True,    None, None,      True,  True)   # build_optimizer
CONFIG  = Preset(1e-3, 0.01,  (0.9, 0.999), 1e-8, False,   1.0,  "float32", True,  True)   # OptimizerConfig
# fmt: on

FUSED = ADAMW._replace(weight_decay=0.0)  # the optimizers that `fuse` makes. Their betas are their own.
MUON_KWARGS = BUILDER._replace(weight_decay=0.0)  # for Muon's matrices, if `muon_kwargs` is given
