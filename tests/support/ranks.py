"""Real processes, kept from test to test because each takes seconds to import torch."""

import collections
import contextlib
import datetime
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from fused_optim_kernels.introspection import warn

TIMEOUT = datetime.timedelta(seconds=240)  # a hang fails one test, and the next gets new processes


def device():
    """This rank's own."""
    return torch.device("cuda", dist.get_rank()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _raise_ours(message, *arguments, show=warnings.showwarning):
    """Ours point at the caller's line, so no filter by module can find them."""
    if any(frame.f_code is warn.__code__ for frame, _ in traceback.walk_stack(sys._getframe())):
        raise message
    show(message, *arguments)


def _join_on_gpus(rank, count, store):
    # The hardest way to start: no backend for the CPU, and new groups that split the default one.
    torch.cuda.set_device(rank)
    own = torch.device("cuda", rank)
    dist.init_process_group("nccl", store, TIMEOUT, world_size=count, rank=rank, device_id=own)


def _join_on_cpus(rank, count, store):
    # Or libraries would take the machine's GPU, as FSDP2 does for its default mesh.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    dist.init_process_group("gloo", store, TIMEOUT, world_size=count, rank=rank)


def _serve(rank, count, store, pipe, threads, set_up):
    torch.set_num_threads(threads)
    set_up(rank, count, store)
    while job := pipe.recv():
        module, name, arguments = job
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("always", category=UserWarning)
                warnings.showwarning = _raise_ours
                pipe.send((getattr(importlib.import_module(module), name)(**arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Ranks:
    """On gloo, with the GPUs hidden. With `prefer_gpus`, on NCCL if the machine has a GPU for each."""

    def __init__(self, count, threads=1, prefer_gpus=False):
        self.count, self._threads, self._workers = count, threads, []
        self.on_gpus = prefer_gpus and torch.cuda.device_count() >= count and dist.is_nccl_available()
        self._set_up = _join_on_gpus if self.on_gpus else _join_on_cpus

    def _start(self):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = rank, self.count, store, theirs, self._threads, self._set_up
            self._workers.append((context.Process(target=_serve, args=arguments, daemon=True), ours))
            self._workers[-1][0].start()
            theirs.close()

    def run(self, function, **arguments):
        """Calls a module-level function on every rank, and returns the results."""
        if not self._workers:
            self._start()
        pipes, results = [pipe for _, pipe in self._workers], {}
        try:
            for pipe in pipes:
                pipe.send((function.__module__, function.__name__, arguments))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT.total_seconds())
                assert ready, f"ranks {list(map(pipes.index, waiting))} hang"
                results[ready[0]], failure = ready[0].recv()
                assert not failure, failure
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []


@contextlib.contextmanager
def warning_of_a_nan(culprit):
    """Expects one warning of a non-finite gradient, which blames `culprit`. With None, it expects none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    blamed = [str(one.message).partition(" had a NaN")[0] for one in caught if one.category is UserWarning]
    assert blamed == ([culprit] if culprit else []), blamed


@contextlib.contextmanager
def counting_collectives():
    counts = collections.Counter()

    def counted(name, function):
        name = "all_gather" if name in ("all_gather_single", "all_gather_into_tensor") else name
        return lambda *args, **kwargs: (counts.update([name]), function(*args, **kwargs))[1]

    names = [name for name in dir(dist) if name.startswith(("all_", "broadcast", "reduce_scatter"))]
    with mock.patch.multiple(dist, **{name: counted(name, getattr(dist, name)) for name in names}):
        yield counts
