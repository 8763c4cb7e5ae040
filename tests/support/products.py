"""The kernels for matrix products that this machine can run."""

from typing import NamedTuple

import torch

from fused_optim_kernels.eager import product as blas
from tests.support.targets import HAS_GPU, HAS_TRITON


class Kernel(NamedTuple):
    name: str
    device: str

    def __str__(self):
        return f"{self.name}-triton-{self.device}" if self.is_triton else f"{self.name}-{self.device}"

    @property
    def is_triton(self):
        return self.name not in ("panels", "blas")


KERNELS = [Kernel("panels", "cpu"), *[Kernel("panels", "cuda")] * HAS_GPU]
if HAS_TRITON:
    from fused_optim_kernels.triton.tma_product import CONFIGURATIONS

    _has_tma = not HAS_GPU or (torch.version.cuda and 9 <= torch.cuda.get_device_capability()[0] < 12)
    _names = ["blas", "tile64", "tile128", *(CONFIGURATIONS if _has_tma else ())]
    KERNELS += [Kernel(name, "cuda" if HAS_GPU else "cpu") for name in _names]


def run(kernel, product):
    if kernel.name == "panels":
        launches = blas.bind(product)
    else:
        from fused_optim_kernels.triton.methods import PRODUCT_KERNELS

        launches = PRODUCT_KERNELS[kernel.name](product)
    with blas.full_precision(product.out.device):
        for launch in launches:
            launch()
