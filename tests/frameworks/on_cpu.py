"""What stands in for CUDA, and for the packages that only load data or log."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (cls,), {})


class _Blank(metaclass=_Anything):
    """It can be subclassed, called, or used as a decorator."""

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return args[0] if args else self

    def __class_getitem__(cls, item):
        return cls


class _BlankModule(types.ModuleType):
    def __getattr__(self, name):
        return getattr(_Blank, name)


class _BlankPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path, target=None):
        is_blank = f"{name}.".startswith(self._prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_blank else None

    def create_module(self, spec):
        return _BlankModule(spec.name)

    def exec_module(self, module):
        module.__version__ = "99.0"


def stand_in_for(*packages):
    sys.meta_path.insert(0, _BlankPackages(packages))


def send_cuda_to_the_cpu():
    import torch._dynamo  # it looks at the real functions

    def on_cpu(factory):
        def make(*args, **kwargs):
            is_cuda = str(kwargs.get("device")).startswith("cuda")
            return factory(*args, **kwargs | ({"device": "cpu"} if is_cuda else {}))

        return make

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "randn", "eye", "zeros_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("Stream", "current_stream", "stream", "synchronize", "set_device", "empty_cache"):
        setattr(torch.cuda, name, mock.MagicMock())
