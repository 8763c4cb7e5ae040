"""T5's pretraining task (Raffel et al., arXiv 1910.10683): hide spans of a text, and predict them."""

import torch
from torch import Tensor

NOISE_DENSITY, MEAN_SPAN = 0.15, 3


def _random_lengths(total: int, count: int, generator: torch.Generator) -> list[int]:
    """`count` positive numbers that add up to `total`."""
    cuts = torch.randperm(total - 1, generator=generator)[: count - 1].sort().values + 1
    return torch.cat([torch.tensor([0]), cuts, torch.tensor([total])]).diff().tolist()


def corrupt(tokens: Tensor, sentinels: Tensor, end: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The input, with a sentinel for each hidden span, and the target, with each span after its sentinel.

    Their lengths depend only on the text's, so a batch needs no padding.
    """
    hidden = max(1, round(len(tokens) * NOISE_DENSITY))
    spans = min(len(sentinels), max(1, round(hidden / MEAN_SPAN)))
    lengths = zip(*(_random_lengths(total, spans, generator) for total in (len(tokens) - hidden, hidden)))
    pieces = tokens.split([length for pair in lengths for length in pair])
    inputs, targets = [], []
    for sentinel, shown, masked in zip(sentinels.split(1), pieces[::2], pieces[1::2]):
        inputs += [shown, sentinel]
        targets += [sentinel, masked]
    return torch.cat([*inputs, torch.tensor([end])]), torch.cat([*targets, torch.tensor([end])])
