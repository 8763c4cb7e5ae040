"""What is compared on which shapes, and the targets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from bench import shapes
from bench.qualify import contenders

# With clipping, torch moves 40 bytes an element and we move 32, so at equal bandwidth 1.25 is the limit.
# Our own target is 0.9 of the bandwidth, which leaves 1.125 if torch reaches all of it.
_OVER_TORCHS_CLIPPING = 1.1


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
    clipping = Rival(
        "clip_grad_norm_ + torch fused", partial(contenders.torch_adamw, clips=True), _OVER_TORCHS_CLIPPING
    )
    flash = Rival("flashoptim", contenders.flashoptim_adamw, package="flashoptim")

    def muon(name, model, over_torch=None):
        rivals = [
            Rival("torch.optim.Muon", contenders.torch_muon, over_torch),
            Rival("compiled, batched", contenders.compiled_muon),
            Rival("compiled, batched, Gram form", contenders.compiled_gram_muon, 1.0),
            # To be ahead of its best form is to be ahead of both.
            Rival("gram-newton-schulz, batched", contenders.batched_gram_muon, 1.0, "gram_newton_schulz"),
            Rival("gram-newton-schulz's Muon", contenders.gram_muon, 1.0, "gram_newton_schulz"),
            Rival("emerging-optimizers", contenders.emerging_muon, package="emerging_optimizers"),
        ]
        return Case(f"Muon, {name}", model, torch.float32, contenders.our_muon, rivals)

    def lora(rank):
        return sized(
            [tuple(rank if size == min(shape) else size for size in shape) for shape in shapes.lora()]
        )

    return [
        Case("AdamW, GPT-2", gpt2, torch.float32, adamw, [fused], 28, 0.9),
        Case("AdamW, Llama", llama, torch.float32, adamw, [fused], 28, 0.9),
        Case("AdamW clipped, Llama", llama, torch.float32, clipped, [clipping], 32, 0.9),
        Case("AdamW bfloat16, Llama", llama, torch.bfloat16, adamw, [fused], 14),
        Case("AdamW 8-bit, Llama", llama, torch.bfloat16, lean, [flash], 14),
        muon("Llama", llama, 2.0),
        muon("small experts", sized([(512, 256, 512), (512, 512, 256)]), 5.0),
        muon("Qwen3's experts", experts),
        muon("LoRA of rank 16", lora(16)),
        muon("LoRA of rank 64", lora(64)),
    ]
