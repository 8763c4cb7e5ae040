"""Times steps in alternation: by CUDA events on a GPU, and by the clock elsewhere."""

import importlib.util
import math
import statistics
import time

import torch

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
    rounds = [[_seconds(step, device) for step in steps] for _ in range(_WARM_UPS + _ROUNDS)]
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


def rows_of(case, device, bandwidth, deadline):
    """One for the copy bandwidth, if that is the limit, and one for each rival."""
    ours = case.ours(_params(case, device))

    def row(against, target, own=None, theirs=None, note=""):
        times = {"ours_ms": own and 1e3 * own, "theirs_ms": theirs and 1e3 * theirs}
        return {
            "case": case.name,
            "against": against,
            **times,
            "ratio": own and theirs / own,
            "target": target,
            "note": note,
        }

    if case.bytes_each:
        floor = case.bytes_each * sum(map(math.prod, case.shapes)) / bandwidth
        yield row("copy bandwidth", case.of_bandwidth, *_medians([ours], device), floor)
    for rival in case.rivals:
        if rival.package and not importlib.util.find_spec(rival.package):
            yield row(rival.name, None, note="not installed")
        elif time.monotonic() > deadline:
            yield row(rival.name, rival.at_least, note="out of time")
        else:
            try:
                theirs = rival.build(_params(case, device))
                theirs()
            except Exception as error:  # a peer may not support this GPU
                yield row(rival.name, rival.at_least, note=f"failed: {type(error).__name__}: {error}"[:200])
                continue
            yield row(rival.name, rival.at_least, *_medians([ours, theirs], device))
            del theirs  # before the next is built
