"""Runs batched matrix products through torch's BLAS."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..interface import Launch, Product

# torch has no symmetric product, so the lower triangle is taken in panels of columns. Narrower
# panels waste fewer FLOPs above the diagonal, but BLAS runs them more slowly. Two are slower than one.
_NARROWEST_PANEL = 128
_MOST_PANELS = 8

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


def bind(product: Product) -> list[Launch]:
    """Returns the launches that compute a product. They must run under `full_precision`."""
    out = product.out
    panels = min(out.shape[2] // _NARROWEST_PANEL, _MOST_PANELS) if product.symmetric else 1
    launches = list(_in_panels(product, panels)) if panels >= 3 else [_whole(product)]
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


def _in_panels(product: Product, panels: int) -> Iterator[Launch]:
    """Yields launches whose result is exactly symmetric. Mirroring only a part would leak Q's rounding."""
    out, side = product.out, product.out.shape[2]
    width = -(-side // (16 * panels)) * 16
    # Each panel is mirrored while it is in cache. The first goes last, so that the top right corner is free.
    for start in reversed(range(0, side, width)):
        end = min(start + width, side)
        yield from map(_whole, _panel(product, slice(start, None), slice(start, end)))
        block, corner = out[:, start:end, start:end], out[:, : end - start, start - end :]
        yield partial(torch.add, block, block.mT, out=corner)
        yield partial(torch.mul, corner, 0.5, out=block)
        if end < side:
            yield partial(out[:, start:end, end:].copy_, out[:, end:, start:end].mT)


def _panel(product: Product, rows: slice, columns: slice) -> Iterator[Product]:
    """Yields a part of the product. On a CPU it comes one matrix at a time.

    There `addmm` hands strides to the library, where in 16 bits `baddbmm` first copies every slice.
    """
    left, right, out, _, addend, *_ = product
    for item in range(len(out)) if out.is_cpu else [slice(None)]:
        yield product._replace(
            left=left[item, rows],
            right=right[item, :, columns],
            out=out[item, rows, columns],
            addend=None if addend is None else addend[item, rows, columns],
        )


def _on_the_diagonal(product: Product) -> list[Launch]:
    diagonal, launches = product.out.diagonal(dim1=1, dim2=2), list[Launch]()
    if product.diagonal_gain != 1:
        launches.append(partial(Tensor.mul_, diagonal, product.diagonal_gain))
    if product.diagonal_shift:
        launches.append(partial(Tensor.add_, diagonal, product.diagonal_shift))
    return launches
