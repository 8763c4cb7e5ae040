"""Counts one step's work on an H100 without one: the real launch code runs, and the kernels do not.

No tensor is ever touched, so models far larger than the memory fit. It prints JSON.
"""

import json
import statistics
import time
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench import shapes
from fused_optim import AdamW, Muon
from fused_optim_kernels.triton import TritonBackend, elementwise
from tests.support.stand_in import standing_in_for
from tests.support.traffic import bytes_moved

MODELS = {
    "gpt2": (shapes.gpt2(), shapes.gpt2_matrices()),
    "llama3_8b": (shapes.llama3_8b(), shapes.llama3_8b_matrices()),
    "qwen3_30b": (shapes.qwen3_30b(), shapes.qwen3_30b_matrices()),
}
SIDES = (128, 256, 576, 768, 4096)


class TorchLaunches(TorchDispatchMode):
    """Operations that would launch a kernel, and copies from the host."""

    kernels = uploads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name == "_to_copy":
            self.uploads += 1
        elif operation.namespace == "aten" and not operation.is_view:
            self.kernels += 1
        return args[0] if operation._schema.is_mutable else operation(*args, **(kwargs or {}))


def untouched(shape):
    param = nn.Parameter(torch.empty(shape))
    param.grad = torch.empty(shape)
    return param


def product_flops(launch):
    *_, depth_units, _, _, _, side, tile_depth = launch.arguments
    return launch.programs * 2 * side**2 * -(-16 * depth_units // tile_depth) * tile_depth


def count(optimizer, driver):
    with mock.patch.object(torch, "zeros_like", torch.empty_like), TorchLaunches():
        optimizer.step()
    moved = []

    def update(kind, table, *arguments, run=elementwise.update):
        moved.append(bytes_moved(kind, table))
        run(kind, table, *arguments)

    driver.launches.clear()
    with (
        mock.patch.object(elementwise, "update", update),
        mock.patch.object(TritonBackend, "update", staticmethod(update)),
        TorchLaunches() as others,
    ):
        optimizer.step()
    return {
        "parameters": sum(p.numel() for group in optimizer.param_groups for p in group["params"]),
        "launches": len(driver.launches) + others.kernels,
        "uploads": others.uploads,
        "bytes": sum(moved),
        "flops": sum(product_flops(launch) for launch in driver.launches if launch.kernel == "_product"),
    }


def host_seconds(optimizer, driver):
    """Without the driver's own time for each launch."""
    times = []
    with mock.patch.multiple(
        torch.Tensor, **dict.fromkeys(("copy_", "add_", "zero_"), lambda self, *_: self)
    ):
        for _ in range(7):
            driver.launches.clear()
            start = time.perf_counter()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def plain_flops(shape):
    *batch, short, long = (*shape[:-2], *sorted(shape[-2:]))
    return torch.Size(batch).numel() * 5 * (4 * short**2 * long + 2 * short**3)


def main():
    report = {}
    with standing_in_for("sm_90") as driver:
        for name, (everything, matrices) in MODELS.items():
            for case, kind, model, limit in [
                ("AdamW", AdamW, everything, None),
                ("AdamW, clipped", AdamW, everything, 1.0),
                ("Muon, clipped", Muon, matrices, 1.0),
            ]:
                optimizer = kind(map(untouched, model), max_grad_norm=limit, backend="triton")
                report[f"{name}: {case}"] = count(optimizer, driver) | {
                    "host_seconds": host_seconds(optimizer, driver),
                    "plain_flops": sum(map(plain_flops, matrices)),
                }
        for side in SIDES:
            flops = count(Muon([untouched((side, 4 * side))], backend="triton"), driver)["flops"]
            report[f"side {side}"] = flops / plain_flops((side, 4 * side))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
