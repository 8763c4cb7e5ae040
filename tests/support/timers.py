"""Tuning on any device, by an injected timer."""

import contextlib
import os
from unittest import mock

from fused_optim.tuning import cache, modes, tuner
from fused_optim_kernels.triton import TritonBackend


@contextlib.contextmanager
def new_process(folder, seconds_of, mode="on"):
    """Tuning as a new process finds it. Yields the methods that are timed, and those that run."""
    timed, used = [], []

    class Named:
        def __init__(self, run, name):
            self.run, self.name = run, name

        def __call__(self, *arguments):
            used.append(self.name)
            self.run(*arguments)

    def iteration(buffers, steps, method, bind=TritonBackend.iteration):
        bound = bind(buffers, steps, method)
        from_moments = bound.from_moments and (lambda table: Named(bound.from_moments(table), str(method)))
        return bound._replace(run=Named(bound.run, str(method)), from_moments=from_moments)

    def timer(run, device):
        timed.append(run.name)
        return seconds_of(run.name)

    with (
        mock.patch.dict(os.environ, FUSED_OPTIM_TUNING=mode, FUSED_OPTIM_TUNING_DIR=str(folder)),
        mock.patch.dict(tuner.TIMERS, cpu=timer, cuda=timer),
        mock.patch.object(TritonBackend, "iteration", staticmethod(iteration)),
        mock.patch.object(tuner, "_decisions", {}),
        mock.patch.object(modes, "_modes", []),
        mock.patch.multiple(cache, _in_memory={}, _warned=set()),
    ):
        yield timed, used


def favouring(winner):
    return lambda method: 0.001 if method == winner else 0.002
