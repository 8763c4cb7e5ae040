"""The processes in which the tests marked `fake_cuda` run."""

import functools
import gc
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_optim.distributed import agreement
from tests.cuda import fake
from tests.cuda.fake import build
from tests.cuda.fake.records import Message, unpaired
from tests.support.ranks import TIMEOUT, Ranks


def _start_alone(rank, count, store):
    torch.cuda.init()
    gc.freeze()  # or each collection would walk all of torch


def _sample_as_zeros(values, sample=agreement._sample):
    """Makes the replica check's calls, whose result here is whatever the allocator's block last held."""
    found = sample(values)
    return found.zero_() if values.is_cuda else found


def _read_as_zeros(counts, read=agreement._read):
    return [0 if counts.is_cuda else count for count in read(counts)]


def _start_rank(backend, rank, count, store):
    _start_alone(rank, count, store)
    agreement._sample, agreement._read = _sample_as_zeros, _read_as_zeros
    # Accelerate reads these, which torchrun would set.
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=count, timeout=TIMEOUT)


def _run_checked(module, name, arguments):
    """Runs a test, which fails on any violation, and returns its messages."""
    fake.whole_log().clear()
    getattr(importlib.import_module(module), name)(**arguments)
    violations = fake.take_violations()
    assert not violations, violations
    return fake.whole_log().of(Message)


class FakeRanks(Ranks):
    """Processes with the library preloaded: `ranks` of them in an NCCL group, or with 0, one without."""

    def __init__(self, ranks, devices, backend):
        super().__init__(max(ranks, 1))
        self._set_up, self._devices = (
            functools.partial(_start_rank, backend) if ranks else _start_alone,
            devices,
        )

    def _start(self):
        library = build.library()
        variables = {
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip(),
            "TRITON_LIBCUDA_PATH": str(library.parent),
            "FAKE_CUDA_DEVICES": str(self._devices),
            "DISABLE_ADDMM_CUDA_LT": "1",  # cuBLASLt is not faked
            "OMP_NUM_THREADS": "1",
        }
        with mock.patch.dict(os.environ, variables):
            for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
                os.environ.pop(name, None)
            super()._start()

    def run_test(self, function, **arguments):
        """Runs it on every rank. It also fails if the ranks' messages do not pair up."""
        results = self.run(
            _run_checked, module=function.__module__, name=function.__name__, arguments=arguments
        )
        problems = unpaired([message for messages in results for message in messages])
        assert not problems, problems


class Pools:
    """The processes for each set of the marker's arguments, which start when a test first needs them."""

    def __init__(self):
        self._pools = {}

    def run_test(self, function, arguments, *, ranks=0, devices=1, backend="nccl", fresh=False):
        if reason := build.obstacle():
            pytest.skip(reason)
        key = ranks, max(ranks, devices), backend
        pool = FakeRanks(*key) if fresh else self._pools.setdefault(key, FakeRanks(*key))
        try:
            pool.run_test(function, **arguments)
        finally:
            if fresh:
                pool.stop()

    def stop(self):
        for pool in self._pools.values():
            pool.stop()
