"""What is compared on which shapes, and the targets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from bench import shapes
from bench.qualify import contenders


class Rival(NamedTuple):
    name: str
    build: Callable
    at_least: float | None = None  # its time over ours
    package: str | None = None  # a peer, which may not be installed


class Case(NamedTuple):
    name: str
    shapes: list
    dtype: torch.dtype
    ours: Callable
    rivals: list[Rival]
    bytes_each: int | None = None  # for a step that memory bounds
    of_bandwidth: float | None = None


def all_cases(toy):
    def sized(model):
        return [tuple(max(2, size // 128) for size in shape) for shape in model[:7]] if toy else model

    gpt2, llama = sized(shapes.gpt2()), sized(shapes.llama3_8b_matrices(layers=2))
    experts = sized([(128, 768, 2048), (128, 2048, 768)])
    adamw, clipped = contenders.our_adamw, partial(contenders.our_adamw, max_grad_norm=1.0)
    lean = partial(adamw, master_weights="remainder", state_dtype=torch.int8)
    fused = Rival("torch fused", contenders.torch_adamw)
    clipping = Rival("clip_grad_norm_ + torch fused", partial(contenders.torch_adamw, clips=True), 1.25)
    flash = Rival("flashoptim", contenders.flashoptim_adamw, package="flashoptim")

    def muons(at_least):
        compiled = partial(contenders.compiled_muon, backend="aot_eager" if toy else "inductor")
        return [
            Rival("torch.optim.Muon", contenders.torch_muon, at_least),
            Rival("compiled, batched", compiled),
            Rival("gram-newton-schulz", contenders.gram_newton_schulz_muon, package="gram_newton_schulz"),
            Rival("emerging-optimizers", contenders.emerging_muon, package="emerging_optimizers"),
        ]

    return [
        Case("AdamW, GPT-2", gpt2, torch.float32, adamw, [fused], 28, 0.9),
        Case("AdamW, Llama", llama, torch.float32, adamw, [fused], 28, 0.9),
        Case("AdamW clipped, Llama", llama, torch.float32, clipped, [clipping], 32, 0.9),
        Case("AdamW bfloat16, Llama", llama, torch.bfloat16, adamw, [fused], 14),
        Case("AdamW 8-bit, Llama", llama, torch.bfloat16, lean, [flash], 14),
        Case("Muon, Llama", llama, torch.float32, contenders.our_muon, muons(2.0)),
        Case(
            "Muon, small experts",
            sized([(512, 256, 512), (512, 512, 256)]),
            torch.float32,
            contenders.our_muon,
            muons(5.0),
        ),
        Case("Muon, Qwen3's experts", experts, torch.float32, contenders.our_muon, muons(None)),
    ]
