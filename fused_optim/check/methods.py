"""Compares every product kernel that tuning could choose with a float64 reference."""

import torch

from fused_optim_kernels import newton_schulz
from fused_optim_kernels.interface import Backend, Method
from fused_optim_kernels.table import matrix_scale

from ..algorithms.ns_coefficients import DEFAULT
from .cases import FLOAT16_LIMIT, iterated

_SHAPE = (144, 240)  # more than one large tile, with ragged edges
_STEPS = 3  # which is one run of the Gram form


def methods_to_check(backend: Backend, device: torch.device) -> list[Method]:
    """Returns one method for each kernel, or none if the backend has no choice."""
    methods = backend.methods(torch.empty(0, *_SHAPE, dtype=backend.matrix_dtype, device=device))
    unmixed = [one for one in methods if one.form == "gram" and one.symmetric == one.general]
    return unmixed if len(methods) > 1 else []


def error_of_method(backend: Backend, device: torch.device, method: Method) -> tuple[float, float]:
    """Returns the largest error divided by the largest entry, and its limit."""
    dtype, matrix = backend.matrix_dtype, torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0))
    workspace = torch.empty(newton_schulz.workspace_bytes(*_SHAPE, dtype), dtype=torch.uint8, device=device)
    buffers = newton_schulz.carve(workspace, 1, *_SHAPE, dtype)
    iteration = backend.iteration(buffers, (DEFAULT,) * _STEPS, method)
    buffers[0].copy_(matrix * (matrix_scale(dtype) / matrix.norm()))
    iteration.run()
    found, expected = iteration.result.cpu().double() / matrix_scale(dtype), iterated(matrix.double(), _STEPS)
    return ((found - expected).abs().max() / expected.abs().max()).item(), FLOAT16_LIMIT
