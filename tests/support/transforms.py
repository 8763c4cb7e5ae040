"""Functions to pass as `orthogonalize_fn`."""

import torch


def polar(batch):
    u, _, vh = torch.linalg.svd(batch, full_matrices=False)
    return u @ vh


def lopsided(batch):
    """It shows any transposition, permutation, padding or scale of a matrix."""
    return batch.cumsum(1).cumsum(2).tanh() + batch.roll(1, 2) + 0.01 * batch.shape[2]
