"""Holds one step, in any precision, to the float64 step from the same weights and state.

Each bound is what the formats allow: a few roundings of float32 arithmetic, and one to the stored format.
"""

from typing import NamedTuple

import torch

from tests.support import reference
from tests.support.reference import exact

_ARITHMETIC = 16 * 2.0**-24
# An 8-bit moment's spacing, relative to itself and, at the least, to the largest of its block.
_CODE_SPACINGS = {
    "exp_avg": (2.0**-3, 2.0**-16),
    "exp_avg_sq": (2.0**-3, 2.0**-31),
    "max_exp_avg_sq": (2.0**-3, 2.0**-31),
    "momentum_buffer": (2.0**-5, 2.0**-6.9),
}


class Record(NamedTuple):
    """A parameter between two steps, in float64."""

    weight: torch.Tensor
    state: dict  # as a checkpoint has it
    stored: dict  # the dtype of the weight, and of each live state tensor

    @property
    def master(self):
        return self.state.get("master_param", self.weight)


def records_of(optimizer):
    saved = optimizer.state_dict()["state"]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        Record(
            exact(param),
            {key: exact(value) for key, value in saved[index].items()},
            {"weight": param.dtype} | {key: value.dtype for key, value in optimizer.state[param].items()},
        )
        for index, param in enumerate(params)
    ]


def spacing(values, dtype, key=None):
    """At least the distance between the two stored numbers around each value."""
    if dtype != torch.int8:
        return torch.finfo(dtype).eps * values.abs().clamp(min=torch.finfo(dtype).tiny)
    flat = values.abs().flatten()
    largest = torch.nn.functional.pad(flat, (0, -len(flat) % 32)).view(-1, 32).amax(1)
    own, of_block = _CODE_SPACINGS[key]
    return torch.maximum(own * flat, of_block * largest.repeat_interleave(32)[: len(flat)]).view(values.shape)


def assert_within(actual, expected, allowed, what):
    assert ((actual - expected).abs() <= allowed).all(), what


def _check_moment(new, key, expected, magnitude):
    allowed = _ARITHMETIC * magnitude + 1.001 * spacing(expected, new.stored[key], key)
    assert_within(new.state[key], expected, allowed, key)


def _weight_slack(new, expected, stochastic):
    if "master_param" in new.state:
        assert_within(new.weight, new.master, spacing(new.master, new.stored["weight"]) / 2, "its rounding")
        return 0 * expected
    return spacing(expected, new.stored["weight"]) * (1.001 if stochastic else 0.501)


def _decayed(start, update, unsure, group):
    """The decayed weight, and the slack where the update's sign is within rounding of the other."""
    decay = group["lr"] * group["weight_decay"] * start
    if not group.get("cautious_weight_decay"):
        return start - decay, 0
    return start - decay * (start * update >= 0), decay.abs() * (update.abs() <= unsure)


def check_adamw(old, new, grad, group, *, stochastic, start_slack):
    options = {key: group[key] for key in ("lr", "betas", "eps", "amsgrad", "maximize")} | {"weight_decay": 0}
    negated, state = reference.adamw(0, grad, old.state, **options)
    absolute = old.state | {"exp_avg": old.state["exp_avg"].abs()}
    negated_bound, bounds = reference.adamw(0, grad.abs(), absolute, **options | {"maximize": False})
    for key in state.keys() - {"step"}:
        _check_moment(new, key, state[key], bounds[key])

    error = _ARITHMETIC * negated_bound.abs()
    decayed, doubt = _decayed(old.master, -negated, error, group)
    allowed = error + _ARITHMETIC * old.master.abs() + doubt + start_slack
    allowed += _weight_slack(new, (decayed + negated).abs() + allowed, stochastic)
    assert_within(new.master, decayed + negated, allowed, "the weight")


def check_muon(old, new, grad, group, *, stochastic, start_slack, ns_error):
    mu, grad = group["momentum"], -grad if group["maximize"] else grad
    terms = mu * old.state["momentum_buffer"], (1 - mu) * grad
    _check_moment(new, "momentum_buffer", sum(terms), sum(map(abs, terms)))

    momentum = new.state["momentum_buffer"]
    direction = mu * momentum + (1 - mu) * grad if group["nesterov"] else momentum
    steps = [reference.JORDAN] * group["ns_steps"]
    update = group["lr"] * reference.muon_update(direction, steps=steps, split=group["split"])
    error = ns_error * update.norm()
    decayed, doubt = _decayed(old.master, update, error, group)
    allowed = _ARITHMETIC * old.master.abs() + doubt + start_slack
    allowed += _weight_slack(new, (decayed - update).abs() + allowed, stochastic)
    assert ((new.master - decayed + update).abs() - allowed).clamp(min=0).norm() <= error, "the weight"
