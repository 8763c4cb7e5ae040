"""Runs batched matrix products through torch's BLAS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..interface import Launch, Product

# torch has no symmetric product, so the lower triangle is taken in panels of columns. Narrower
# panels waste fewer FLOPs above the diagonal, but BLAS runs them more slowly. A few are slower than one.
_NARROWEST_PANEL = 96
_FEWEST_PANELS, _MOST_PANELS = 4, 8

Mirror = Callable[[Tensor, int], Iterator[Launch]]
"""This binds the mirroring of matrices whose lower triangle was computed in panels of some width."""

_NARROW_SUMS = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)


def _own_precision(settings: Any) -> str:
    """Returns matmul's own setting, and leaves it at "none", which means that it inherits one.

    torch shows an inherited value as if it were matmul's own. Writing it back would end the inheritance.
    """
    shown: str = settings.fp32_precision
    settings.fp32_precision = "none"
    return "none" if settings.fp32_precision == shown else shown


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Overrides TF32, bfloat16 passes and 16-bit sums, with any of which a Gram run can diverge."""
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    settings, before = library.matmul, dict[str, Any]()
    try:
        if settings.fp32_precision not in ("none", "ieee"):
            before["fp32_precision"] = _own_precision(settings)
            settings.fp32_precision = "ieee"
        if device.type == "cuda":
            for name in _NARROW_SUMS:
                if getattr(settings, name):
                    before[name] = True
                    setattr(settings, name, False)
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _mirror(matrices: Tensor, width: int) -> Iterator[Launch]:
    """Yields launches that make the matrices exactly symmetric. Mirroring only a part leaks Q's rounding."""
    side = matrices.shape[-1]
    starts = range(0, side, width)
    for start in starts:
        end = min(start + width, side)
        block, corner = matrices[..., start:end, start:end], matrices[..., : end - start, start - end :]
        yield partial(torch.add, block, block.mT, out=corner)  # which is free until the loop below
        yield partial(torch.mul, corner, 0.5, out=block)
    for start in starts[:-1]:
        end = start + width
        yield partial(matrices[..., start:end, end:].copy_, matrices[..., end:, start:end].mT)


def bind(product: Product, mirror: Mirror = _mirror) -> list[Launch]:
    """Returns the launches that compute a product. They must run under `full_precision`."""
    out = product.out
    panels = min(out.shape[2] // _NARROWEST_PANEL, _MOST_PANELS) if product.symmetric else 1
    launches = list(_in_panels(product, panels, mirror)) if panels >= _FEWEST_PANELS else [_whole(product)]
    return launches + _on_the_diagonal(product)


def bind_whole(product: Product) -> list[Launch]:
    """Does what `bind` does in one call, since on a GPU the panels' launches cost more than they save."""
    return [_whole(product), *_on_the_diagonal(product)]


def _whole(product: Product) -> Launch:
    left, right, out, alpha, addend, beta, *_ = product
    assert product.gains is None
    if addend is None:
        addend, beta = out, 0.0  # BLAS then ignores its values, NaN included
    elif alpha == 0:  # as in a cubic step. In bfloat16 on a CPU, torch's baddbmm then gives garbage.
        return partial(torch.mul, addend, beta, out=out)
    multiply = torch.baddbmm if out.ndim == 3 else torch.addmm
    return partial(multiply, addend, left, right, beta=beta, alpha=alpha, out=out)


def _in_panels(product: Product, panels: int, mirror: Mirror) -> Iterator[Launch]:
    """Yields the launches of the lower triangle's panels, and then those that mirror it.

    A CPU takes one matrix at a time, and mirrors it while it is in cache. There `addmm` hands strides to the
    library, where in 16 bits `baddbmm` first copies every slice.
    """
    left, right, out, _, addend, *_ = product
    side = out.shape[2]
    width = -(-side // (16 * panels)) * 16
    for item in range(len(out)) if out.is_cpu else [slice(None)]:
        for start in range(0, side, width):
            rows, columns = slice(start, None), slice(start, start + width)
            part = product._replace(
                left=left[item, rows], right=right[item, :, columns], out=out[item, rows, columns]
            )
            yield _whole(part._replace(addend=None if addend is None else addend[item, rows, columns]))
        yield from mirror(out[item], width)


def _on_the_diagonal(product: Product) -> list[Launch]:
    diagonal, launches = product.out.diagonal(dim1=1, dim2=2), list[Launch]()
    if product.diagonal_gain != 1:
        launches.append(partial(Tensor.mul_, diagonal, product.diagonal_gain))
    if product.diagonal_shift:
        launches.append(partial(Tensor.add_, diagonal, product.diagonal_shift))
    return launches
