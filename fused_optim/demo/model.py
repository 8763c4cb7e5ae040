"""Defines a small GPT over bytes."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """A Block is causal attention and an MLP, each after a norm."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = rearrange(qkv, "b t (part head d) -> part b head t d", part=3, head=self.heads)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(rearrange(attended, "b head t d -> b t (head d)"))
        result: Tensor = x + self.mlp(x)
        return result


class GPT(nn.Module):
    """This is a language model of bytes, with learned positions."""

    def __init__(self, context: int, width: int = 128, layers: int = 4, heads: int = 4):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the mean loss, in nats, of predicting each byte from those before it."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        logits = self.head(self.norm(self.blocks(self.tokens(inputs) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
