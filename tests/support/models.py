"""Small optimizers and models that many tests share."""

import torch
from torch import nn

from fused_optim import Muon


def mixed_optimizer(kind, target, dtype=torch.float32, **options):
    """The same four named parameters, with gradients, every time. Muon gives the vectors to AdamW."""
    torch.manual_seed(0)
    matrices = [("wide", target.param(8, 20, dtype=dtype)), ("stack", target.param(2, 8, 8, dtype=dtype))]
    vectors = [("long", target.param(1030, dtype=dtype)), ("short", target.param(20, dtype=dtype))]
    groups = [{"params": matrices}, {"params": vectors, **({"use_muon": False} if kind is Muon else {})}]
    return kind(groups, **{"lr": 0.1, "backend": target.backend, **options})


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def model_optimizer(kind, model, **options):
    return kind(model if kind is Muon else model.named_parameters(), **options)


class Experts(nn.Module):
    is_transposed = True

    def __init__(self, count, width):
        super().__init__()
        self.up = nn.Parameter(0.3 * torch.randn(count, width, 2 * width))
        self.down = nn.Parameter(0.3 * torch.randn(count, 2 * width, width))

    def forward(self, x):
        return (x @ self.up).tanh() @ self.down


class MoeBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)
        self.gate = nn.Linear(width, 3, bias=False)
        self.experts = Experts(3, width)

    def forward(self, x):
        mixed = self.mix(self.norm(x))
        return x + torch.einsum("te,etd->td", self.gate(mixed).softmax(-1), self.experts(mixed))


class Moe(nn.Module):
    """A language model of plain modules, with one of everything that routing tells apart."""

    def __init__(self, width=8, layers=2, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, width)
        self.layers = nn.Sequential(*(MoeBlock(width) for _ in range(layers)))
        self.out = nn.Linear(width, 11, bias=False)
        if tied:
            self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.layers(self.embed(tokens)))


def train(model, optimizer, steps, scheduler=None):
    """Each step has its own fixed batch."""
    for step in steps:
        tokens = torch.randint(11, (17,), generator=torch.Generator().manual_seed(step))
        nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def by_name(optimizer, key):
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}
