"""Times steps in alternation: by CUDA events on a GPU, and by the clock elsewhere."""

import gc
import statistics
import time

import torch

from fused_optim.tuning import tuner

_WARM_UPS, _ROUNDS = 2, 9


def _seconds(step, device, repeats=3):
    """Of steps in a row, as in training, where the host runs ahead of the device."""
    if device.type != "cuda":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _medians(steps, device):
    count = _WARM_UPS + (_ROUNDS if device.type == "cuda" else 1)  # toys only show that the code runs
    rounds = [[_seconds(step, device) for step in steps] for _ in range(count)]
    return [statistics.median(times) for times in zip(*rounds[_WARM_UPS:])]


def copy_bandwidth(device, size):
    """Bytes read and written in a second."""
    source = torch.randn(size // 4, device=device)
    destination = torch.empty_like(source)
    return 2 * size / _medians([lambda: destination.copy_(source)], device)[0]


def _params(case, device):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(0.02 * torch.randn(s, dtype=case.dtype, device=device)) for s in case.shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def times_of(case, rival, device):
    """The seconds of our step, and then of the rival's, if there is one."""
    torch.compiler.reset()  # or earlier cases' shapes would count towards its limit on recompiling
    if device.type == "cuda":  # the last rival's memory
        gc.collect()
        torch.cuda.empty_cache()
    builds = [case.ours, rival.build] if rival else [case.ours]
    # Compiling toys for the CPU would take minutes.
    with torch.compiler.set_stance("default" if device.type == "cuda" else "force_eager"):
        return _medians([build(_params(case, device)) for build in builds], device)


def chosen_methods(device):
    """What tuning has chosen in this process, by shape."""
    indexed = torch.empty(0, device=device).device
    return dict(line.split(": ", 1) for line in tuner.describe_choices(indexed))
