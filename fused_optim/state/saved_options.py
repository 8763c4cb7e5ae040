"""The options of the whole optimizer, as a checkpoint keeps them.

The backend and the process groups are left out, since they describe the machine and not the run.
"""

from collections.abc import Mapping
from typing import Any

from .precision import Precision

DEFAULT_WORKSPACE_BYTES = 2**30

ATTRIBUTE_DEFAULTS: dict[str, Any] = {
    "max_grad_norm": None,
    "skip_nonfinite": None,
    "skip_above": None,
    "skip_above_median": None,
    "track_norms": False,
    "fused_grad_scaler": False,
    "max_workspace_bytes": DEFAULT_WORKSPACE_BYTES,
}
"""What each saved attribute is if the constructor is given `None` and no checkpoint has set it."""

NAMES = (*ATTRIBUTE_DEFAULTS, "master_weights", "state_dtype")
FUNCTION = "orthogonalize_fn"  # only its name can be saved


def as_saved(
    attributes: Mapping[str, Any], precision: Precision, function_name: str | None
) -> dict[str, Any]:
    """Returns those that are not at their defaults, as JSON can hold them."""
    dtype = precision.state_dtype and str(precision.state_dtype).removeprefix("torch.")
    options = {name: attributes[name] for name in ATTRIBUTE_DEFAULTS if name in attributes}
    options |= {"master_weights": precision.master_weights, "state_dtype": dtype, FUNCTION: function_name}
    return {name: value for name, value in options.items() if value != ATTRIBUTE_DEFAULTS.get(name)}
