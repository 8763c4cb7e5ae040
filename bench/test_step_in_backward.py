"""The peak memory and the time of a training step, with and without `step_in_backward`."""

import itertools
import weakref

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
    """The most bytes that are alive at once, in all the storages that any torch operation has returned."""

    def __init__(self, existing):
        super().__init__()
        self.now = self.most = 0
        self._known = weakref.WeakSet()
        self._add(existing)

    def _add(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._known:
                self._known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._remove, storage.nbytes())
        self.most = max(self.most, self.now)

    def _remove(self, size):
        self.now -= size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self._add(filter(torch.is_tensor, tree_leaves(result)))
        return result


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_peak_bytes(report, device, kind):
    """Over the first two steps, so with planning. It counts the activations too."""
    each = {}
    for in_backward in (False, True):
        run = Run(kind, device, in_backward)
        sizes = [param.numel() for param in run.model.parameters()]
        assert max(sizes) < 0.05 * sum(sizes)
        with Peak(itertools.chain(run.model.parameters(), [run.tokens])) as peak:
            run.step()
            run.step()
        each[in_backward] = peak.most / sum(sizes)
    report(
        {"with step()": f"{each[False]:.2f}", "in backward": f"{each[True]:.2f}", "target": MOST_BYTES[kind]}
    )
    assert each[True] <= MOST_BYTES[kind] < each[False]


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_a_training_step_is_about_as_fast(compare, device, kind):
    ours, ordinary = (Run(kind, device, in_backward) for in_backward in (True, False))
    compare(ours.step, ordinary.step, rounds=11 if kind is AdamW else 3, at_least=1 / SLOWEST)
