"""This numbers a step's clipping scopes, and turns their norms into a factor for each group."""

import math
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fused_optim_kernels.interface import CLIP_EPS
from fused_optim_kernels.table import upload, upload_integers

from ..planning.hyperparameters import Hyperparameters


def scope_names(hypers: Sequence[Hyperparameters]) -> list[dict[int, str]]:
    """Returns the names of the scopes, for each optimizer of a step, by group."""
    prefixes = [f"optimizers[{number}]." if len(hypers) > 1 else "" for number in range(len(hypers))]
    return [
        {index: scope.name or f"{prefix}param_groups[{index}]" for index, scope in hyper.scopes.items()}
        for prefix, hyper in zip(prefixes, hypers)
    ]


class Scopes:
    """These are the scopes of one step. Number 0 is that of the groups which have none.

    Attributes:
        of_groups: For each optimizer, each group's number.
    """

    def __init__(self, hypers: Sequence[Hyperparameters], of_all_stages: Iterable[str] | None):
        """Numbers them alike on all pipeline stages, whichever scopes each has itself."""
        own = scope_names(hypers)
        self.names = sorted(
            {n for names in own for n in names.values()} if of_all_stages is None else of_all_stages
        )
        numbers = {name: number for number, name in enumerate(self.names, 1)}
        self.of_groups = [[0] * len(hyper.algorithms) for hyper in hypers]
        limits: dict[str, float] = {}
        for hyper, of_groups, names in zip(hypers, self.of_groups, own):
            for index, name in names.items():
                limit = hyper.scopes[index].threshold(hyper.max_grad_norm)
                if limits.setdefault(name, limit) != limit:
                    raise ValueError(
                        f"The groups of clip_scope {name!r} must have one max_grad_norm, but "
                        f"param_groups[{index}] has {limit}, and an earlier one {limits[name]}. A group "
                        "without one has the optimizer's."
                    )
                if name not in numbers:
                    raise RuntimeError(
                        f"param_groups[{index}] has the new clipping scope {name!r}, but pipeline stages "
                        "agree on their scopes in the first step. Give it to the group before that."
                    )
                of_groups[index] = numbers[name]

    def clip_factors(self, number: int, hyper: Hyperparameters, by_scope: Tensor) -> Tensor:
        """Returns the factors for the groups of optimizer `number`, from each scope's sum of squares."""
        values = array("d", [hyper.max_grad_norm or math.inf]) * len(hyper.algorithms)
        for index, scope in hyper.scopes.items():
            values[index] = scope.threshold(hyper.max_grad_norm)
        limits = upload(values, torch.float64, by_scope.device)
        norms = by_scope.sqrt()[upload_integers(self.of_groups[number], by_scope.device)]
        # The C++ kernels rely on a NaN without a payload.
        factors = (limits / (norms + CLIP_EPS)).clamp(max=1).nan_to_num(nan=math.nan)
        return torch.where(limits < math.inf, factors, 1)
