"""What releases saved. Never write one of these files again: add another."""

from pathlib import Path

import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"


def released(name):
    return torch.load(FIXTURES / name, weights_only=True)
