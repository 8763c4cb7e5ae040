"""Runs `python -m fused_optim check`, which compares each kernel on this machine's devices with float64."""

import functools
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable

import torch

from fused_optim_kernels import select_backend
from fused_optim_kernels.cpu import CpuBackend

from ..tuning import modes, tuner
from ..tuning.cache import Cache
from .cases import CASES, error_of, error_of_method, methods_to_check


def run_check() -> bool:
    """Prints a report, and returns whether every case agrees."""
    start = time.perf_counter()
    print(", ".join(f"{name} {_version(name)}" for name in ("fused-optim", "torch", "triton")))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    try:
        print(f"Tuning on GPUs is {modes.current_mode()}")
    except ValueError as error:
        print(f"FAILED: {error}")
        return False
    failures = 0
    for device, name in _targets():
        print(f"\n{_describe(device, name)}")
        with modes.unpinned():  # nobody has pinned the shapes of this check
            failures += _check(device, name)
    verdict = f"{failures} FAILED" if failures else "All agree with float64"
    print(f"\n{verdict}, in {time.perf_counter() - start:.0f} s.")
    return not failures


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _targets() -> list[tuple[torch.device, str | None]]:
    """Returns each device with a backend's name, where `None` means the device's default."""
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())]
    interpreted = [(devices[0], "triton")] if os.environ.get("TRITON_INTERPRET") == "1" else []
    return [*((device, None) for device in devices), *interpreted]


def _describe(device: torch.device, name: str | None) -> str:
    label = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    try:
        backend = select_backend(device, name)
    except RuntimeError:
        return f"{label}: no backend"  # each case says why
    detail = f" with {backend.instruction_set}" if isinstance(backend, CpuBackend) else ""
    return f"{label}: backend {backend.name!r}{detail}"


def _check(device: torch.device, backend: str | None) -> int:
    """Returns the number of failures."""
    verdicts = [_report(case.name, functools.partial(error_of, case, device, backend)) for case in CASES]
    try:
        kernels = select_backend(device, backend)
    except RuntimeError:
        return verdicts.count(False)  # each case has said why
    for method in methods_to_check(kernels, device):
        measure = functools.partial(error_of_method, kernels, device, method)
        verdicts.append(_report(f"Newton-Schulz by {method}", measure))
    if kernels.name == "triton" and device.type in tuner.TIMERS:
        print(f"  Tuning's cache is {Cache(device).folder}")
        for line in tuner.describe_choices(device, cached=True):
            print(f"  chosen  {line}")
    return verdicts.count(False)


def _report(name: str, measure: Callable[[], tuple[float, float]]) -> bool:
    try:
        error, limit = measure()
    except Exception as failure:  # a kernel that does not compile is a finding too
        print(f"  FAILED  {name}: {type(failure).__name__}: {failure}", flush=True)
        return False
    agrees = error <= limit
    print(f"  {'ok' if agrees else 'FAILED':<8}{name:<63}error {error:.1e}, limit {limit:.0e}", flush=True)
    return agrees
