"""This declares the settings: the options of the whole optimizer, which no group can have.

A checkpoint keeps most of them. It leaves out the backend and the state's device, which describe the machine.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

import torch
from torch import Tensor
from typing_extensions import TypedDict

from ..algorithms.transforms import UserTransform
from ..common import parse, validate
from ..common.option import BETAS, FLAG, SCALAR, Kind, declared, integer, one_of, option, read_options
from ..common.param_groups import error_context
from ..types import BackendName, ElementwiseName, MasterWeights, Scalar, StateDtype

Settings = dict[str, Any]
"""These are an optimizer's settings, by name."""

FUNCTION = "orthogonalize_fn"  # only its name can be saved
_STATE_DTYPES = (torch.float32, torch.bfloat16, torch.int8)
_read_other = parse.one_of(None, *get_args(ElementwiseName))


def _limit(off: str) -> Kind:
    def check(name: str, value: Any) -> float:
        return validate.positive(f"{name} (None turns {off} off)", value, finite=False)

    return Kind(validate.optional(check), parse.norm_limit)


def _check_factor(name: str, value: Any) -> float:
    if not validate.real(name, value) > 1:
        raise ValueError(
            f"{name} multiplies the median of recent gradient norms, so it must be above 1, but is {value}."
        )
    return float(value)


def _read_state_dtype(name: str, value: Any) -> torch.dtype | None:
    if isinstance(value, str):
        return parse.dtype(name, value, _STATE_DTYPES)
    dtype: torch.dtype | None = validate.choice(name, value, (None, *_STATE_DTYPES))
    return dtype


def _read_device(name: str, value: Any) -> str | None:
    device: str | None = parse.one_of(None, "cpu")(
        name, str(value) if isinstance(value, torch.device) else value
    )
    return device


def _check_function(name: str, value: Any) -> Any:
    if not (value is None or callable(value)):
        raise ValueError(f"{name} must be a function, but is {validate.shown(value)}.")
    return value


# fmt: off
class SharedSettings(TypedDict, total=False):
    """Every optimizer has these."""

    max_grad_norm: Annotated[float | None, option(_limit("clipping"),
        "Clips the 2-norm of all gradients together to this value. Clipping happens inside the step, and "
        "does not rewrite the gradients. `inf` measures the norm without clipping. Read the norm from "
        "`grad_norm`. A group with its own `max_grad_norm` is clipped by its own norm, or by the joint norm "
        "of all groups with the same `clip_scope`.", None, is_saved=True)]
    skip_nonfinite: Annotated[bool | None, option(FLAG.or_none(),
        "What to do with an Inf or NaN gradient. By default it never reaches a weight or a moment: a step "
        "that measures the gradient norm, as clipping does, is skipped whole, and any other step leaves the "
        "affected elements unchanged. Both cases count in `skipped_steps`. `True` measures the norm in every "
        "step. `False` lets such gradients through, as torch does.", None, is_saved=True)]
    skip_above: Annotated[float | None, option(_limit("it"),
        "Skips a step whose `grad_norm` is above this value, or is not finite.", None, is_saved=True)]
    skip_above_median: Annotated[float | None, option(Kind(_check_factor, parse.norm_limit).or_none(),
        "Skips a step whose gradient norm is above this many times the median of the last 32 norms. No spike "
        "is detected in the first 17 steps.", None, is_saved=True)]
    track_norms: Annotated[bool | None, option(FLAG,
        "If true, each step measures the per-parameter norms that `norms()` returns.", False, is_saved=True)]
    master_weights: Annotated[MasterWeights | None, option(one_of(MasterWeights),
        "How 16-bit parameters keep updates that are too small for their precision. The default, "
        '`"stochastic"`, rounds stochastically and takes no memory. `"float32"` keeps a float32 copy of each '
        'weight, called its master weight. `"remainder"` keeps only the 16 bits that a bfloat16 weight '
        'lacks, as an int16, and gives the same float32 value. `"nearest"` rounds the weights as torch does, '
        "and loses the small updates.",
        None, is_saved=True, is_fixed=True)]
    state_dtype: Annotated[StateDtype | None, option(Kind(_read_state_dtype, _read_state_dtype),
        "The dtype of the moments: float32, bfloat16, or int8 for block-scaled 8 bits. The default is the "
        "parameter's dtype, or float32 if the parameter is float16 or has a master "
        "weight.", None, is_saved=True, is_fixed=True)]
    state_device: Annotated[Literal["cpu"] | torch.device | None, option(Kind(_read_device, _read_device),
        '`"cpu"` keeps the moments, master weights and moving averages in pinned host memory, and each step '
        "streams them through the GPU. Results and checkpoints stay the same.", None, is_fixed=True)]
    fused_grad_scaler: Annotated[bool | None, option(FLAG,
        "If true, `torch.amp.GradScaler` leaves unscaling and skipping to the optimizer's step, so that the "
        "host never waits for the GPU.", False, is_saved=True)]
    backend: Annotated[BackendName | None, option(one_of(BackendName),
        'The kernels to use: `"triton"`, `"cpu"` or `"eager"`. By default each device gets its fastest '
        "backend. A backend that you name never falls back to another.", None)]


class MuonSettings(TypedDict, total=False):
    """Only `Muon` has these."""

    other_algorithm: Annotated[ElementwiseName | None, option(Kind(_read_other, _read_other),
        'The algorithm for the parameters that Muon does not update: `"adamw"` (the default), `"lion"` or '
        '`"ademamix"`. Lion and AdEMAMix use their own default options, which a rule or a group can change.',
        None, is_fixed=True)]
    orthogonalize_fn: Annotated[Callable[[Tensor], Tensor] | None, option(Kind(_check_function, None),
        "A function to use instead of Newton-Schulz. It takes a batch of whole matrices U/‖U‖, of shape "
        "(count, A, B), and returns a tensor of the same shape and dtype. The dtype is `ns_dtype`: by "
        "default float32, or float64 for float64 weights. The function works under every sharding. Loading a "
        "checkpoint raises an error if its run had such a function and this optimizer has "
        "none.", None, is_fixed=True)]
    max_workspace_bytes: Annotated[int | None, option(integer(0),
        "The limit on each device's scratch memory, which is exceeded only if a single matrix needs more. "
        "The default is 1 GiB.",
        2**30, is_saved=True)]


class _AdamWInMuon(TypedDict, total=False):
    """These are not in `defaults`, since a scheduler that finds betas there cycles them and not momentum."""

    adamw_betas: Annotated[tuple[Scalar, Scalar], option(BETAS,
        "The default `betas` for the groups with `use_muon=False`.", is_fixed=True)]
    adamw_eps: Annotated[float, option(SCALAR,
        "The default `eps` for the groups with `use_muon=False`.", is_fixed=True)]
# fmt: on


ADAMW_SETTINGS = declared(SharedSettings)
SETTINGS = declared(SharedSettings, MuonSettings, _AdamWInMuon)


def checked(settings: Settings) -> Settings:
    return read_options(map(SETTINGS.__getitem__, settings), settings)


def from_arguments(arguments: Mapping[str, Any]) -> tuple[Settings, set[str]]:
    """Returns the settings among a constructor's arguments, and the names of those that it left unset."""
    given = {name: arguments[name] for name in SETTINGS if name in arguments}
    unset = {name for name, value in given.items() if value is None and SETTINGS[name].is_saved}
    given = {name: validate.as_plain(value) for name, value in given.items()}
    settings = given | {name: SETTINGS[name].default for name in unset}
    return settings | {name: checked(settings)[name] for name in ("state_dtype", "state_device")}, unset


def as_saved(settings: Settings) -> dict[str, Any]:
    """Returns the saved settings that are not at their defaults, as JSON can hold them."""
    values = checked(settings)
    saved = {n: value for n, value in values.items() if SETTINGS[n].is_saved and value != SETTINGS[n].default}
    if "state_dtype" in saved:
        saved["state_dtype"] = str(saved["state_dtype"]).removeprefix("torch.")
    if settings.get(FUNCTION) is not None:
        saved[FUNCTION] = UserTransform.of(settings[FUNCTION]).name
    return saved


def restored(settings: Settings, unset: set[str], saved: Mapping[str, Any]) -> Settings:
    """Returns the settings after a load. Each that is unset gets its saved value, or else its default."""
    if saved.get(FUNCTION) and settings.get(FUNCTION) is None:
        raise ValueError(
            f"The checkpoint's run had orthogonalize_fn={saved[FUNCTION]}, which cannot be saved. Pass it to "
            "the constructor, or load with keep_options=True to continue without it."
        )
    with error_context("The checkpoint's options"):
        return settings | checked({name: saved.get(name, SETTINGS[name].default) for name in unset})
