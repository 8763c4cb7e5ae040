"""Counts one step's work on an H100 without one: the real launch code runs, and the kernels do not.

No tensor is ever touched, so models far larger than the memory fit. It prints JSON.
"""

import json
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench import shapes
from fused_optim import AdamW, Muon
from tests.support.stand_in import standing_in_for
from tests.support.traffic import counting_passes

MODELS = {
    "GPT-2 small": (shapes.gpt2(), shapes.gpt2_matrices()),
    "Llama-3-8B": (shapes.llama3_8b(), shapes.llama3_8b_matrices()),
    "Qwen3-30B-A3B": (shapes.qwen3_30b(), shapes.qwen3_30b_matrices()),
}
SIDES = (128, 256, 576, 768, 4096)
SMALL = [(32, 16, 4096), (32, 4096, 16), (128, 32, 512), (32, 64, 4096), (64, 64)]
CLIPPED, DEGREE_9 = {"max_grad_norm": 1.0}, {"ns_coefficients": "degree9", "ns_steps": 3}
_HIDDEN = shapes.llama3_8b_matrices()
OTHER_ALGORITHMS = {
    "Muon": (Muon, _HIDDEN, {}),
    "NorMuon": (Muon, _HIDDEN, {"algorithm": "normuon"}),
    "Muon, Hyperball": (Muon, _HIDDEN, {"hyperball": True}),
    "Muon, averaged": (Muon, _HIDDEN, {"ema_decay": 0.999}),
    "AdamW, Hyperball": (AdamW, _HIDDEN, {"hyperball": True}),
    "AdamW, averaged": (AdamW, _HIDDEN, {"ema_decay": 0.999}),
    "Sinkhorn": (Muon, [(128256, 4096)] * 2, {"algorithm": "sinkhorn"}),
}
TRACKED = {
    f"{case}{suffix}": (kind, model, options | more)
    for case, (kind, model, options) in {"AdamW": (AdamW, _HIDDEN, {}), **OTHER_ALGORITHMS}.items()
    if not case.endswith("averaged")
    for suffix, more in {", clipped": CLIPPED, ", clipped, tracked": CLIPPED | {"track_norms": True}}.items()
}


class TorchLaunches(TorchDispatchMode):
    """Operations that would launch a kernel, copies from the host, and cuBLAS's FLOPs."""

    kernels = uploads = flops = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "_to_copy":
            self.uploads += 1
        elif operation.namespace == "aten" and not operation.is_view:
            self.kernels += 1
        if name == "baddbmm":
            self.flops += 2 * kwargs["out"].numel() * args[1].shape[2]
            self.kernels += kwargs.get("beta", 1) != 0  # torch first copies the addend
        return kwargs.get("out", args[0]) if operation._schema.is_mutable else operation(*args, **kwargs)


def untouched(shape):
    param = nn.Parameter(torch.empty(shape))
    param.grad = torch.empty(shape)
    return param


def product_flops(launch):
    if launch.kernel == "_tma_product":  # whose tiles may be wide, and more than its programs
        *_, depth_units, _, _, _, tiles, _, width, height, tile_depth = launch.arguments
    else:
        *_, depth_units, _, _, _, height, tile_depth = launch.arguments
        tiles, width = launch.programs, height
    return tiles * 2 * height * width * -(-16 * depth_units // tile_depth) * tile_depth


def count(optimizer, driver):
    with mock.patch.object(torch, "zeros_like", torch.empty_like), TorchLaunches():
        optimizer.step()
    moved = []
    driver.launches.clear()
    with counting_passes(lambda _, size: moved.append(size)), TorchLaunches() as others:
        optimizer.step()
    products = [launch for launch in driver.launches if launch.kernel.endswith("_product")]
    return {
        "parameters": sum(p.numel() for group in optimizer.param_groups for p in group["params"]),
        "launches": len(driver.launches) + others.kernels,
        "uploads": others.uploads,
        "bytes": sum(moved),
        "flops": sum(map(product_flops, products)) + others.flops,
        "kernels": Counter(launch.kernel for launch in driver.launches),
    }


def plain_flops(shape):
    *batch, short, long = (*shape[:-2], *sorted(shape[-2:]))
    return torch.Size(batch).numel() * 5 * (4 * short**2 * long + 2 * short**3)


def main():
    report = {}
    with standing_in_for("sm_90") as driver:
        for name, (everything, matrices) in MODELS.items():
            for case, kind, model, options in [
                ("AdamW", AdamW, everything, {}),
                ("AdamW, clipped", AdamW, everything, CLIPPED),
                ("Muon, clipped", Muon, matrices, CLIPPED),
                ("Muon, clipped, degree9", Muon, matrices, CLIPPED | DEGREE_9),
            ]:
                optimizer = kind(list(map(untouched, model)), **options, backend="triton")
                report[f"{name}: {case}"] = count(optimizer, driver) | {
                    "plain_flops": sum(map(plain_flops, matrices))
                }
        for case, (kind, model, options) in (OTHER_ALGORITHMS | TRACKED).items():
            with mock.patch("fused_optim.planning.planner.why_without_radius", return_value=None):
                report[case] = count(kind(list(map(untouched, model)), **options, backend="triton"), driver)
        for shape in SMALL:
            report[f"small {shape}"] = count(Muon([untouched(shape)], backend="triton"), driver)
        for side in SIDES:
            flops = count(Muon([untouched((side, 4 * side))], backend="triton"), driver)["flops"]
            report[f"side {side}"] = flops / plain_flops((side, 4 * side))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
