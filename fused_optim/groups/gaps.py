"""Says what routing could not do, with the rule that does it."""

import re
from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import MatrixAlgorithm
from ..common.param_groups import first_of
from .assign import Assignment
from .model_tree import Weight

_LARGE_SHARE = 0.1
_SMALLEST_SIZE = 4  # of a matrix that may be a dense map, and not a few vectors or taps
_FUSED = re.compile(
    r"qkv|query_key_value|(^|[._])(to_|w)?kv($|[._](?![ab]_))|gate_up|w1[23]|kqv|qv_", re.IGNORECASE
)


def _pattern(names: Sequence[str]) -> str:
    """Returns the source of a regular expression for these names, and the same names in other layers."""
    parts = ([r"\d+" if part.isdigit() else re.escape(part) for part in name.split(".")] for name in names)
    kinds = dict.fromkeys(map(r"\.".join, parts))
    return f'r"^{next(iter(kinds))}$"' if len(kinds) == 1 else f'r"^({"|".join(kinds)})$"'


def _is_stack(weight: Weight) -> bool:
    """Guesses whether a weight of 4 or more dimensions is a batch of matrices, and not a convolution."""
    shape = weight.param.shape  # routing already knows batches of three dimensions
    return len(shape) > 3 and min(shape[-2:]) >= min(shape[:2])  # a kernel has far fewer taps than channels


def _suggested_rule(unknown: Sequence[Weight], ndim: int) -> str:
    weights = [weight for weight in unknown if weight.param.ndim == ndim]
    batch_dims = ndim - 2 if all(map(_is_stack, weights)) else 0
    view = "" if ndim == 2 else f', "batch_dims": {batch_dims}'
    return f'{{"pattern": {_pattern([weight.name for weight in weights])}, "role": "hidden"{view}}}'


def unrouted_hint(assignments: Sequence[Assignment]) -> str:
    """Returns a warning's text if a large share of the matrices gets AdamW only because it is unknown."""
    sized = [one for one in assignments if not is_lazy(one.weight.param)]
    unrouted = (one.weight for one in sized if one.is_unrouted)
    unknown = [one for one in unrouted if sum(size >= _SMALLEST_SIZE for size in one.param.shape) >= 2]
    elements = sum(weight.param.numel() for weight in unknown)
    routed = sum(one.weight.param.numel() for one in sized if issubclass(one.algorithm, MatrixAlgorithm))
    if not unknown or elements < _LARGE_SHARE * (elements + routed):
        return ""
    rules = [_suggested_rule(unknown, ndim) for ndim in sorted({weight.param.ndim for weight in unknown})]
    share, first = elements / (elements + routed), first_of([weight.name for weight in unknown])
    return (
        f"AdamW updates {share:.0%} of the weights that may be hidden matrices, because the optimizer cannot "
        f'tell what {first} is for. To use Muon, pass rules=[{", ".join(rules)}], with "transposed": True if '
        'they are stored (in, out). To keep AdamW, write "use_muon": False instead of the role.'
    )


def warn_of_unsplit(assignments: Sequence[Assignment]) -> None:
    """Warns of fused weights that stay whole. Nothing shows if a QKV is concatenated or interleaved."""
    matrices = [one for one in assignments if issubclass(one.algorithm, MatrixAlgorithm)]
    whole = [one.weight.name for one in matrices if "split" not in one.view]
    how = (
        '"split": 3} for three equal parts, or give "split" the parts\' sizes. Add "interleaved": True if '
        "the parts repeat for each head"
    )
    if fused := [name for name in whole if _FUSED.search(name) and ".lora_A." not in name]:
        warn(
            f"split_fused does not know the parts of {first_of(fused)}, and leaves it whole. Add the rule "
            f'{{"pattern": {_pattern(fused)}, {how}.'
        )
    elif matrices and len(whole) == len(matrices):
        warn(
            f'split_fused found no fused weight. If there is one, add the rule {{"pattern": its name, {how}.'
        )
