"""The peak memory and the time of a training step, with and without `step_in_backward`."""

import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_optim import AdamW, Muon
from fused_optim.demo.model import GPT

CONTEXT = 128  # tokens in a step. So few make the optimizer a large share of its time.
LEANEST = {"master_weights": "stochastic", "state_dtype": torch.int8}
MOST_BYTES, SLOWEST = {AdamW: 4.4, Muon: 3.6}, 1.1


class Run:
    """A GPT of 303M parameters, whose largest tensor is 1.4% of it."""

    def __init__(self, kind, device, in_backward):
        torch.manual_seed(0)
        self.model = GPT(CONTEXT, width=1024, layers=24, heads=16).to(device, torch.bfloat16)
        self.optimizer = kind(self.model if kind is Muon else self.model.parameters(), lr=1e-4, **LEANEST)
        self.tokens, self.in_backward = torch.randint(256, (1, CONTEXT + 1), device=device), in_backward

    def step(self):
        loss = self.model(self.tokens)
        if self.in_backward:
            with self.optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class Peak(TorchDispatchMode):
    """The most bytes that are alive at once, in all the storages that any torch operation has returned.

    Activations are those that the model's forward pass makes. Their gradients always count.
    """

    def __init__(self, model):
        super().__init__()
        self.without_activations = self.in_all = 0
        self._known, self._alive, self._is_forward = weakref.WeakSet(), Counter(), False
        self._add(model.parameters())
        model.register_forward_pre_hook(lambda *_: setattr(self, "_is_forward", True))
        model.register_forward_hook(lambda *_: setattr(self, "_is_forward", False))

    def _add(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._known:
                self._known.add(storage)
                self._alive[self._is_forward] += storage.nbytes()
                weakref.finalize(storage, self._alive.subtract, {self._is_forward: storage.nbytes()})
        self.without_activations = max(self.without_activations, self._alive[False])
        self.in_all = max(self.in_all, self._alive.total())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self._add(filter(torch.is_tensor, tree_leaves(result)))
        return result


@pytest.mark.parametrize("in_backward", [False, True], ids=["after", "in backward"])
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_peak_bytes(report, device, kind, in_backward):
    """Over the first two steps, so with planning."""
    run = Run(kind, device, in_backward)
    sizes = [param.numel() for param in run.model.parameters()]
    assert max(sizes) < 0.05 * sum(sizes)
    with Peak(run.model) as peak:
        run.step()
        run.step()
    each = peak.without_activations / sum(sizes)
    figures = {"peak with `step()`": f"{each:.2f}"}
    if in_backward:
        figures = {"peak in backward": f"{each:.2f}", "with activations": f"{peak.in_all / sum(sizes):.2f}"}
    report("backward", kind.__name__, figures)
    assert (each <= MOST_BYTES[kind]) == in_backward


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_a_training_step_is_about_as_fast(compare, device, kind):
    ours, ordinary = (Run(kind, device, in_backward) for in_backward in (True, False))
    row, show = ("backward", kind.__name__), lambda speed: {"speed of a training step": f"{speed:.2f}×"}
    compare(row, ours.step, ordinary.step, rounds=11 if kind is AdamW else 3, at_least=1 / SLOWEST, show=show)
