"""The backends that this machine can run."""

import importlib.util
from typing import NamedTuple

import torch
from torch import nn

from fused_optim_kernels import select_backend


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"

    @property
    def is_triton(self):
        return self.backend == "triton"

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype).to(self.device)

    def param(self, *shape, dtype=torch.float32):
        """A random parameter with a random gradient."""
        param = nn.Parameter(self.randn(*shape, dtype=dtype))
        param.grad = self.randn(*shape, dtype=dtype)
        return param

    def kernels(self):
        return select_backend(torch.device(self.device), self.backend)


HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

# "cpu" is never skipped: the build treats it as optional, so only the tests notice a C++ error.
CPU = Target("cpu", "cpu")
TARGETS = [CPU, Target("eager", "cpu")]
if HAS_TRITON:
    TARGETS.append(Target("triton", "cuda" if HAS_GPU else "cpu"))
if HAS_GPU:
    TARGETS.append(Target("eager", "cuda"))
