"""Tensors in awkward layouts, fenced with NaN, and comparisons of whole optimizers."""

import copy
import io
import math

import torch
from hypothesis import strategies as st
from torch import nn

_FENCE = 64  # elements: a multiple of every vector width, so that "contiguous" stays aligned

# Drawing this seeds torch, so that Hypothesis can replay an example's random values.
torch_seeds = st.integers(0, 2**32).map(lambda seed: torch.manual_seed(seed).initial_seed())

WRITABLE_LAYOUTS = ("contiguous", "reversed", "channels_last", "misaligned", "every_other", "padded")
writable_layouts = st.sampled_from(WRITABLE_LAYOUTS)
gradient_layouts = st.sampled_from((*WRITABLE_LAYOUTS, "expanded"))


def _strides(shape, layout):
    order = list(range(len(shape)))[::-1]  # innermost first
    if layout == "reversed":
        order.reverse()
    elif layout == "channels_last" and len(shape) > 2:
        order.insert(0, order.pop(-2))
    strides, stride = [0] * len(shape), 2 if layout == "every_other" else 1
    for dim in order:
        strides[dim] = stride
        stride *= max(shape[dim], 1) + 3 * (layout == "padded")
    if layout == "expanded" and shape:
        strides[0] = 0
    return strides, stride


class Fenced:
    """Lays values out inside a buffer of NaN. A stray read poisons the result, and a stray write shows."""

    def __init__(self, values, layout, device):
        strides, span = _strides(values.shape, layout)
        self._geometry = (values.shape, strides)
        self._start = _FENCE + (layout == "misaligned")
        self._buffer = torch.full((span + 2 * _FENCE,), math.nan, dtype=values.dtype, device=device)
        self.tensor = self._buffer[self._start :].as_strided(*self._geometry)
        own = slice(0, 1) if layout == "expanded" and values.ndim else ...
        self.tensor[own] = values[own].to(device)

    def assert_intact(self):
        outside = torch.ones_like(self._buffer, dtype=torch.bool)
        outside[self._start :].as_strided(*self._geometry).fill_(False)
        assert self._buffer[outside].isnan().all()


def twin(param):
    """An independent copy, with its gradient."""
    other = nn.Parameter(param.detach().clone())
    other.grad = None if param.grad is None else param.grad.clone()
    return other


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def snapshot(optimizer):
    """Copies of every parameter and its state."""
    return [
        {"param": param.detach().clone(), **copy.deepcopy(optimizer.state.get(param, {}))}
        for param in params_of(optimizer)
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def take_steps(optimizer, seeds):
    """One step for each seed, on gradients that depend only on it and on the parameters' shapes."""
    for seed in seeds:
        for param in params_of(optimizer):
            values = torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
            param.grad = values.to(param)
        optimizer.step()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copy_weights(source, destination):
    for old, new in zip(params_of(source), params_of(destination)):
        new.data.copy_(old)
