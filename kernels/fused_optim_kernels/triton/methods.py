"""Lists the kernels that can run Newton-Schulz on a batch. The first is used where nothing has been timed."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import newton_schulz
from ..eager import product as blas
from ..interface import Iteration, Launch, Method, Product
from ..introspection import warn
from ..restarts import Polynomial
from . import coarse, on_chip, product, tma_product
from .launch import Target, target_of

ON_CHIP = Method("on-chip")

PRODUCT_KERNELS: dict[str, Callable[[Product], list[Launch]]] = {
    **{
        name: functools.partial(tma_product.bind, configuration=configuration)
        for name, configuration in tma_product.CONFIGURATIONS.items()
    },
    "tile128": functools.partial(product.bind, tile=128),
    "tile64": functools.partial(product.bind, tile=64),
    "blas": blas.bind_whole,
}


def _lacks_tensor_cores(target: Target) -> bool:
    return 0 < target.capability < 80


@functools.cache  # so that it comes once
def _warn_of_old_gpu(capability: int) -> None:
    warn(
        f"fused_optim's matrix kernels need compute capability 8.0, and this GPU has {capability / 10}. "
        "Muon's products will run through cuBLAS, which takes up to twice the arithmetic."
    )


def _own_kernels(side: int, length: int, dtype: torch.dtype, target: Target) -> list[str]:
    if dtype == torch.float32 or side < 128:
        return ["tile64"]
    has_tma = target.is_hopper_or_later or target.maker == "interpreter"
    large = [*tma_product.configurations_for(side, length), "tile128"] if has_tma else ["tile128"]
    if dtype == torch.bfloat16 and target.capability == 90:
        large.remove("tile128")  # it spills under Hopper's register cap
    # Under 512, or with a last tile that is mostly padding, large tiles leave a triangle little to save.
    return [*large, "tile64"] if side >= 512 and -side % 128 <= side // 16 else ["tile64", *large]


def methods(batch: Tensor) -> list[Method]:
    target, (side, length) = target_of(batch.device), sorted(batch.shape[1:])
    if _lacks_tensor_cores(target):
        _warn_of_old_gpu(target.capability)
    if batch.dtype == torch.float64 or _lacks_tensor_cores(target):  # not every target has a float64 `tl.dot`
        return [Method(form, "blas", "blas") for form in newton_schulz.forms(batch)]
    pairs = []
    for kernel in _own_kernels(side, length, batch.dtype, target):
        mixed, alone = (kernel, "blas"), (kernel, kernel)
        # Where there is no triangle to skip, cuBLAS's warp specialisation should win on Hopper.
        pairs += [mixed, alone] if target.is_hopper_or_later else [alone, mixed]
    pairs.append(("blas", "blas"))
    found = [Method(form, *pair) for pair in pairs for form in newton_schulz.forms(batch)]
    fits = side <= on_chip.LARGEST_SIDE and length <= on_chip.LONGEST_SIDE
    return [ON_CHIP, *found] if fits and batch.dtype == torch.float16 else found


def iteration(buffers: Sequence[Tensor], steps: tuple[Polynomial, ...], method: Method) -> Iteration:
    def bind(one: Product) -> list[Launch]:
        is_general = not one.symmetric and one.gains is None  # cuBLAS takes no gains
        return PRODUCT_KERNELS[method.general if is_general else method.symmetric](one)

    if method.symmetric == "blas" or not steps:
        return newton_schulz.bind(buffers, steps, method.form, bind, blas.full_precision)
    gains = coarse.new_gains(buffers[0])
    if method == ON_CHIP:
        found = on_chip.iteration(buffers[0], steps, gains[1])
    else:
        found = newton_schulz.bind(buffers, steps, method.form, bind, blas.full_precision, gains)
    return coarse.with_packing(found, buffers[0], gains)
