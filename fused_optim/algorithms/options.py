"""This declares every option of a parameter group. The classes differ only in which signatures take them."""

from functools import partial
from typing import Annotated, Any

import torch
from typing_extensions import TypedDict

from ..common import parse, validate
from ..common.option import ANY, BETAS, FLAG, RATE, SCALAR, Kind, Option, declared, integer, one_of, option
from ..types import Coefficients, FloatDtype, MuonVariant, Scalar, ShapeScaleName
from . import ns_coefficients


def _check_split(name: str, split: Any) -> int | tuple[int, ...]:
    split = validate.as_plain(split)
    if isinstance(split, tuple) and split:
        return tuple(validate.integer(f"each size in {name}", size, least=1) for size in split)
    return validate.integer(name, split, least=1)


def _check_heads(name: str, sizes: Any) -> int | tuple[int, ...]:
    sizes = validate.as_builtin(sizes)
    if sizes is True:
        raise ValueError(f"{name}=True needs the model, as in Muon(model). Give a group the size of a head.")
    return False if sizes is False or sizes is None else _check_split(name, sizes)


def _parse_heads(name: str, value: Any) -> int | tuple[int, ...]:
    is_flag = isinstance(value, bool) or (isinstance(value, str) and value.strip().isalpha())
    return parse.flag(name, value) if is_flag else parse.sizes(name, value)


def _check_scale(name: str, value: Any) -> Scalar:
    return validate.rate(name, validate.positive(name, value))


FRACTION = Kind(partial(validate.scalar, below=1), parse.fraction)
POSITIVE = Kind(_check_scale, parse.positive)
_NS_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


# fmt: off
class _Positional(TypedDict, total=False):
    """Every signature that has these names them itself, in the order of the library that it replaces."""

    lr: Annotated[Scalar, option(RATE, "The learning rate. It can be a one-element tensor.")]
    betas: Annotated[tuple[Scalar, Scalar], option(BETAS, "AdamW's β₁ and β₂, which can be tensors.")]
    eps: Annotated[float, option(SCALAR, "The floor of the update's denominator.")]
    weight_decay: Annotated[float, option(RATE, "Each step multiplies a weight by 1 − lr·weight_decay.")]
    momentum: Annotated[float, option(FRACTION, "Muon's μ, which can be a one-element tensor.", 0.95)]
    ns_steps: Annotated[int, option(integer(0, below=100), "How many polynomials Newton-Schulz applies.", 5)]
    matched_adamw_rms: Annotated[float | None, option(POSITIVE.or_none(),
        'The RMS of Muon\'s update under `"match_rms_adamw"`, which giving it selects. At 0.2, AdamW\'s `lr` '
        "and decay carry over.", None)]
    fused: Annotated[bool | None, option(ANY, "It changes nothing, since the step is always fused.", None)]


class TorchOptions(TypedDict, total=False):
    """torch's optimizers take these by position, and `build_optimizer` takes them by keyword."""

    amsgrad: Annotated[bool, option(FLAG, "It has AdamW divide by the largest second moment so far.", False)]
    nesterov: Annotated[bool, option(FLAG, "It has Muon use Nesterov momentum.", True)]
    ns_coefficients: Annotated[Coefficients, option(Kind(ANY.check, ns_coefficients.parse_coefficients),
        'One (a, b, c), one for each of `ns_steps`, `"polar_express"`, `"degree9"` with `ns_steps=3`, or '
        '`"deepseek_v4"` with `ns_steps=10`. A schedule that diverges raises.', ns_coefficients.DEFAULT)]
    adjust_lr_fn: Annotated[ShapeScaleName | None, option(one_of(ShapeScaleName),
        'Muon\'s factor s for a matrix of A rows and B columns. `None` or `"original"` gives √max(1, A/B), '
        '`"match_rms_adamw"` gives `matched_adamw_rms`·√max(A, B), and `"spectral_unclamped"` gives √(A/B).',
        None)]


class SharedGroupOptions(TypedDict, total=False):
    """Both optimizers take these by keyword."""

    maximize: Annotated[bool, option(FLAG, "It has the step ascend the gradient.", False)]
    capturable: Annotated[bool, option(FLAG, "It permits capture in a CUDA graph.", False, is_omitted=True)]
    cautious_weight_decay: Annotated[bool, option(FLAG,
        "It decays an element only where the update does not move it away from zero (arXiv 2510.12402).",
        False, is_omitted=True)]
    hyperball: Annotated[bool, option(FLAG,
        "It keeps each matrix's norm at its first value, and makes `lr` the size of a step relative to that "
        "norm. Such a group takes only matrices, and has no weight decay. Given a model, it applies to the "
        "hidden matrices.", False, is_omitted=True)]
    per_head: Annotated[bool, option(Kind(_check_heads, _parse_heads),
        "It makes each head of a model's Q, K and V a matrix of its own, for Muon or Hyperball. In a group "
        "or a rule, it can be the size of a head.", False, is_omitted=True)]
    ema_decay: Annotated[Scalar | None, option(FRACTION.or_none(),
        "It keeps a float32 moving average of each weight, for `averaged`.", None, is_omitted=True)]


class AdamWGroupOptions(TypedDict, total=False):
    """Only `AdamW` takes these."""

    foreach: Annotated[bool | None, option(Kind(ANY.check, parse.flag), "It changes nothing.", None)]
    differentiable: Annotated[bool, option(ANY, "`True` raises: the kernels run outside autograd.", False)]


class MuonGroupOptions(TypedDict, total=False):
    """Only `Muon` takes these."""

    algorithm: Annotated[MuonVariant | None, option(ANY,
        "The algorithm of the groups that name none and have no `use_muon=False`. Given a model, "
        '`"polora"` is for its LoRA pairs alone. A group or a rule can also name `"adamw"`, `"lion"` or '
        '`"ademamix"`.', None, is_omitted=True)]
    normuon_beta2: Annotated[Scalar, option(FRACTION, "NorMuon's β₂.", 0.95, is_omitted=True)]
    normuon_rows: Annotated[bool, option(FLAG,
        "It gives NorMuon a second moment for each row, even where the columns are more.",
        False, is_omitted=True)]
    ns_dtype: Annotated[FloatDtype | None, option(
        Kind(partial(validate.choice, choices=_NS_DTYPES), parse.optional(parse.dtype)),
        "The dtype of Newton-Schulz's operands. By default it is float16 on Triton and float32 elsewhere, or "
        "float64 for float64 weights. On a CPU, try bfloat16 only if it has units for that.", None)]


class _OnlyInGroups(TypedDict, total=False):
    """Only a group or a rule sets these."""

    use_muon: Annotated[bool, option(FLAG, "`False` gives one of `Muon`'s groups `other_algorithm`.")]
    batch_dims: Annotated[int | None, option(integer(0).or_none(),
        "How many leading dimensions count matrices. By default it is 1 for a 3-D weight, or else 0.", None)]
    transposed: Annotated[bool, option(FLAG, "The weight is stored (in, out).", False)]
    split: Annotated[int | tuple[int, ...] | None, option(Kind(_check_split, parse.sizes).or_none(),
        "It divides the fan-out into this many equal parts, or into parts of these sizes.", None)]
    interleaved: Annotated[bool, option(FLAG, "The sizes of `split` are a pattern that repeats.", False)]
    sinkhorn_steps: Annotated[int, option(integer(1, below=100),
        "How many times Sinkhorn normalises rows or columns.", 11, is_omitted=True)]
    sinkhorn_threshold: Annotated[float, option(Kind(parse.real, parse.real),
        "Sinkhorn leaves out the rows whose norm is at most this share of the mean.", 1e-3, is_omitted=True)]
    sinkhorn_scale: Annotated[float, option(POSITIVE, "It scales Sinkhorn's update.", 0.18, is_omitted=True)]
    decoupled_weight_decay: Annotated[bool, option(ANY, "`False` raises, since that would be Adam.", True)]
# fmt: on


GROUP_OPTIONS = declared(
    _Positional, TorchOptions, SharedGroupOptions, AdamWGroupOptions, MuonGroupOptions, _OnlyInGroups
)


def named(*names: str) -> tuple[Option, ...]:
    return tuple(GROUP_OPTIONS[name] for name in names)
