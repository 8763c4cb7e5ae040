"""Captures a step in a CUDA graph, or on the CPU in a stand-in for one.

Like a graph, the stand-in runs nothing while it captures, and then repeats the same operations on the same
memory, with the numbers that they had.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fused_optim.planning import cuda_graphs
from fused_optim_kernels.cpu import library


class OnDevice(torch.Tensor):
    """A number that the host must not read."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def clone(self):
        return super().clone().as_subclass(OnDevice)


def device_number(value, device):
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    return tensor.as_subclass(OnDevice) if device == "cpu" else tensor


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._nodes = []

    def add(self, function, *args, **kwargs):
        self._nodes.append(lambda: function(*args, **kwargs))
        return True  # as the C++ kernels do

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        if operation.is_view or operation.namespace != "aten" or "split" in operation.__name__:
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            self.add(operation, *args, **kwargs)
            return kwargs.get("out", args[0])
        result = operation(*args, **kwargs)
        self.add(lambda: result.copy_(operation(*args, **kwargs)))
        return result.fill_(torch.nan if result.is_floating_point() else 0)

    def replay(self):
        with torch.no_grad():
            for node in self._nodes:
                node()


@contextlib.contextmanager
def capturing(device):
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return
    graph = _Recording()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(cuda_graphs, "capturing_device", return_value=torch.device("cpu"))
        )
        for name in ("fused_optim_prepare", "fused_optim_run"):  # their arguments are raw addresses
            kernel = getattr(library.load(), name)
            stack.enter_context(
                mock.patch.object(library.load(), name, lambda *args, run=kernel: graph.add(run, *args))
            )
        yield stack.enter_context(graph)
