"""Compiles every configuration of the TMA kernel for a real GPU without one, in every variant.

`python -m tests.support.compile_tma sm_90 float16` prints a JSON report of the machine code.
"""

import json
import sys

import torch

from bench.count_gpu_work import product_flops
from fused_optim_kernels.interface import Product
from fused_optim_kernels.triton import tma_product
from tests.support.compile_for_gpu import describe, variants
from tests.support.stand_in import standing_in_for

SIDE = 1024


def products(dtype):
    """Returns the kinds of product that Newton-Schulz has, with a symmetric and then a general one last."""
    x = torch.empty(1, SIDE, SIDE, dtype=dtype)
    return [
        Product(x, x.mT, x, symmetric=True),
        Product(x.mT, x, x, symmetric=True),
        Product(x, x, x, addend=x, beta=1.0, symmetric=True),
        Product(x, x, x, addend=x, beta=1.0, gains=torch.ones(1)),
        Product(x, x, x, symmetric=True),
        Product(x, x, x),
    ]


def main(gpu, dtype):
    report, kernel = {}, tma_product._tma_product
    with standing_in_for(gpu) as driver:
        for name, configuration in tma_product.CONFIGURATIONS.items():
            before = len(variants(kernel))
            for product in products(getattr(torch, dtype)):
                (launch,) = tma_product.bind(product, configuration)
                launch()
            report[name] = {
                "variants": [describe(kernel, variant) for variant in variants(kernel)[before:]],
                "flops": [product_flops(launch) / (2 * SIDE**3) for launch in driver.launches[-2:]],
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
