"""`python -m fused_optim check`: holds each kernel, on this machine's devices, to float64."""

import importlib.metadata
import os
import platform
import time

import torch

from fused_optim_kernels import select_backend
from fused_optim_kernels.cpu import CpuBackend

from .cases import CASES, Case, error_of


def run_check() -> bool:
    """Prints a report, and returns whether every case agrees."""
    start = time.perf_counter()
    print(", ".join(f"{name} {_version(name)}" for name in ("fused-optim", "torch", "triton")))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    failures = 0
    for device, name in _targets():
        print(f"\n{_describe(device, name)}")
        failures += sum(not _report(case, device, name) for case in CASES)
    verdict = f"{failures} FAILED" if failures else "All agree with float64"
    print(f"\n{verdict}, in {time.perf_counter() - start:.0f} s.")
    return not failures


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _targets() -> list[tuple[torch.device, str | None]]:
    """Each device, with the backend that it gets by default."""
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


def _report(case: Case, device: torch.device, backend: str | None) -> bool:
    try:
        error, limit = error_of(case, device, backend)
    except Exception as failure:  # a kernel that does not compile is a finding too
        print(f"  FAILED  {case.name}: {type(failure).__name__}: {failure}", flush=True)
        return False
    agrees = error <= limit
    print(
        f"  {'ok' if agrees else 'FAILED':<8}{case.name:<46}error {error:.1e}, limit {limit:.0e}", flush=True
    )
    return agrees
