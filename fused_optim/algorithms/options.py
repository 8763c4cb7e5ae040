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
        raise ValueError(
            f"{name}=True needs the model, as in Muon(model). In a parameter group, set it to the size of "
            "one attention head instead."
        )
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
    betas: Annotated[tuple[Scalar, Scalar], option(BETAS,
        "AdamW's β₁ and β₂, the decay rates of its two moments. They can be tensors.")]
    eps: Annotated[float, option(SCALAR,
        "A small number that is added to the update's denominator, to keep it above zero.")]
    weight_decay: Annotated[float, option(RATE,
        "The decoupled weight decay. Each step multiplies a weight by 1 − lr·weight_decay.")]
    momentum: Annotated[float, option(FRACTION, "Muon's momentum μ. It can be a one-element tensor.", 0.95)]
    ns_steps: Annotated[int, option(integer(0, below=100), "The number of Newton-Schulz iterations.", 5)]
    matched_adamw_rms: Annotated[float | None, option(POSITIVE.or_none(),
        'The RMS that Muon\'s update is scaled to. Setting it selects `adjust_lr_fn="match_rms_adamw"`. At '
        "0.2 the update has about AdamW's size, so one `lr` and weight decay can serve both algorithms. The "
        "best `lr` may still be several times AdamW's.", None)]
    fused: Annotated[bool | None, option(ANY,
        "Accepted for compatibility. It has no effect, because the step is always fused.", None)]


class TorchOptions(TypedDict, total=False):
    """torch's optimizers take these by position, and `build_optimizer` takes them by keyword."""

    amsgrad: Annotated[bool, option(FLAG,
        "If true, AdamW divides by the largest second moment so far (AMSGrad).", False)]
    nesterov: Annotated[bool, option(FLAG, "If true, Muon uses Nesterov momentum.", True)]
    ns_coefficients: Annotated[Coefficients, option(Kind(ANY.check, ns_coefficients.parse_coefficients),
        "The coefficients of the Newton-Schulz iterations: one triple (a, b, c), a list of `ns_steps` "
        'triples, `"polar_express"`, `"degree9"` with `ns_steps=3`, or `"deepseek_v4"` with `ns_steps=10`. '
        "Coefficients that diverge raise an error.", ns_coefficients.DEFAULT)]
    adjust_lr_fn: Annotated[ShapeScaleName | None, option(one_of(ShapeScaleName),
        "Chooses the factor s that scales Muon's update of a matrix of A rows and B columns. "
        '`"original"` gives √max(1, A/B), `"match_rms_adamw"` gives `matched_adamw_rms`·√max(A, B), and '
        '`"spectral_unclamped"` gives √(A/B). `None` means `"match_rms_adamw"` if you pass a model, and '
        '`"original"` otherwise.',
        None)]


class SharedGroupOptions(TypedDict, total=False):
    """Both optimizers take these by keyword."""

    maximize: Annotated[bool, option(FLAG,
        "If true, the step maximizes the objective instead of minimizing it.", False)]
    capturable: Annotated[bool, option(FLAG,
        "If true, the step can be captured in a CUDA graph.", False, is_omitted=True)]
    cautious_weight_decay: Annotated[bool, option(FLAG,
        "If true, an element gets no weight decay in a step whose update moves it away from zero "
        "(arXiv 2510.12402).",
        False, is_omitted=True)]
    hyperball: Annotated[bool, option(FLAG,
        "If true, each matrix keeps its initial norm, and `lr` is the size of a step relative to that norm. "
        "A group with this option can hold only matrices, and has no weight decay. If you pass a model, the "
        "option applies to its hidden matrices.", False, is_omitted=True)]
    per_head: Annotated[bool, option(Kind(_check_heads, _parse_heads),
        "If true, each attention head of a model's Q, K and V projections is a separate matrix. Under AdamW "
        "that matters only with `hyperball`. In a group or a rule, you can give the size of one head "
        "instead.", False, is_omitted=True)]
    ema_decay: Annotated[Scalar | None, option(FRACTION.or_none(),
        "The decay rate of a float32 moving average of each weight, such as 0.999. Use the averages with "
        "`averaged()`.", None, is_omitted=True)]


class AdamWGroupOptions(TypedDict, total=False):
    """Only `AdamW` takes these."""

    foreach: Annotated[bool | None, option(Kind(ANY.check, parse.flag),
        "Accepted for compatibility. It has no effect, because the step is always fused.", None)]
    differentiable: Annotated[bool, option(ANY,
        "Must be `False`, because the kernels run outside autograd.", False)]


class MuonGroupOptions(TypedDict, total=False):
    """Only `Muon` takes these."""

    algorithm: Annotated[MuonVariant | None, option(ANY,
        '`"muon"`, `"normuon"`, `"sinkhorn"` or `"polora"`. '
        "It applies to every group that has neither its own `algorithm` nor `use_muon=False`. If you "
        'pass a model, `"polora"` applies only to its LoRA pairs. A group or a rule can also choose '
        '`"adamw"`, `"lion"` or `"ademamix"`.', None, is_omitted=True)]
    normuon_beta2: Annotated[Scalar, option(FRACTION, "NorMuon's β₂.", 0.95, is_omitted=True)]
    normuon_rows: Annotated[bool, option(FLAG,
        "If true, NorMuon keeps a second moment for each row, even in a matrix with more columns than rows.",
        False, is_omitted=True)]
    ns_dtype: Annotated[FloatDtype | None, option(
        Kind(partial(validate.choice, choices=_NS_DTYPES), parse.optional(parse.dtype)),
        "The dtype of the matrices in the Newton-Schulz iterations. By default it is float16 on Triton and "
        "float32 elsewhere, or float64 for float64 weights. On a CPU, try bfloat16 only if the CPU has "
        "bfloat16 instructions.", None)]


class _OnlyInGroups(TypedDict, total=False):
    """Only a group or a rule sets these."""

    use_muon: Annotated[bool, option(FLAG,
        "If false, this group of a `Muon` optimizer is updated by `other_algorithm`, which is AdamW by "
        "default.")]
    batch_dims: Annotated[int | None, option(integer(0).or_none(),
        "The number of leading dimensions that index a stack of matrices. By default it is 1 for a 3-D "
        "weight, and 0 for any other.", None)]
    transposed: Annotated[bool, option(FLAG,
        "If true, the weight is stored as (in, out) instead of (out, in).", False)]
    split: Annotated[int | tuple[int, ...] | None, option(Kind(_check_split, parse.sizes).or_none(),
        "Splits the weight's output dimension into separate matrices. Give the number of equal parts, or the "
        "size of each part.", None)]
    interleaved: Annotated[bool, option(FLAG,
        "If true, the sizes in `split` are a pattern that repeats along the output dimension.", False)]
    sinkhorn_steps: Annotated[int, option(integer(1, below=100),
        "How many times Sinkhorn normalises rows or columns.", 11, is_omitted=True)]
    sinkhorn_threshold: Annotated[float, option(Kind(parse.real, parse.real),
        "Sinkhorn leaves out the rows whose norm is at most this share of the mean.", 1e-3, is_omitted=True)]
    sinkhorn_scale: Annotated[float, option(POSITIVE,
        "The factor that scales Sinkhorn's update.", 0.18, is_omitted=True)]
    decoupled_weight_decay: Annotated[bool, option(ANY,
        "Must be `True`. Without decoupled weight decay, the algorithm would be Adam.", True)]
# fmt: on


GROUP_OPTIONS = declared(
    _Positional, TorchOptions, SharedGroupOptions, AdamWGroupOptions, MuonGroupOptions, _OnlyInGroups
)


def named(*names: str) -> tuple[Option, ...]:
    return tuple(GROUP_OPTIONS[name] for name in names)
