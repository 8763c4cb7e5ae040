"""Compiles every Triton kernel for a real GPU without one, through the optimizers' own launch code.

A stand-in driver makes launches on CPU tensors compile and do nothing. Triton cannot both interpret
and compile in one process, so this runs as a program: `python -m tests.support.compile_for_gpu 90`.
It prints a JSON report.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fused_optim import AdamW, Muon
from fused_optim_kernels.interface import Pass
from fused_optim_kernels.triton import TritonBackend
from tests.support.modes import MODES
from tests.support.targets import CPU

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class StandInDriver:
    def __init__(self, capability):
        self.launches = 0
        self._target = GPUTarget("cuda", capability, 32)
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (None, None, 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": SHARED_MEMORY[capability]},
        )

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            self.launches += 1

        return launch


def kernels():
    """Every `triton.jit` function that is launched, as opposed to called by another."""
    modules = [
        module for name, module in sys.modules.items() if name.startswith("fused_optim_kernels.triton.")
    ]
    found = {}
    for module in modules:
        with open(module.__file__, encoding="utf-8") as source:
            found |= {
                name: getattr(module, name) for name in re.findall(r"^\s+(_\w+)\[\(", source.read(), re.M)
            }
    return found


def variants(function):
    return [kernel for cache in function.device_caches.values() for kernel in cache[0].values()]


def describe(function, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        text = subprocess.run(dump, check=True, capture_output=True, text=True).stdout
    constants = {function.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    if "FORMAT" in constants:
        stored, used = constants["FORMAT"][:2]
        constants = {"PASS": Pass(constants["PASS"]).name, "stored": [s for s, u in zip(stored, used) if u]}
    return {
        "constants": constants,
        "signature": {name: str(kind) for name, kind in kernel.src.signature.items()},
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "stack": int(re.search(r"STACK:(\d+)", text)[1]),
        "shared": kernel.metadata.shared,
        "instructions": Counter(re.findall(r"\b(?:LDG|STG|HG?MMA|UTCHMMA)[\w.]*", text)),
    }


def step_every_variant():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for amsgrad in (False, True):
            AdamW([CPU.param(9, dtype=dtype)], amsgrad=amsgrad, backend="triton").step()
        Muon([CPU.param(32, 64, dtype=dtype)], max_grad_norm=1, backend="triton").step()
    for dtype, options in MODES.values():
        for kind in (AdamW, Muon):
            kind([CPU.param(32, 64, dtype=dtype)], **options, backend="triton").step()
    AdamW([CPU.param(9)], amsgrad=True, state_dtype=torch.int8, backend="triton").step()
    for ns_dtype in (torch.float16, torch.bfloat16, torch.float32):
        shapes = [(512, 1024), (1024, 512), (512, 512)] + [(64, 32), (32, 32)] * (ns_dtype == torch.float16)
        Muon([CPU.param(*shape) for shape in shapes], ns_dtype=ns_dtype, backend="triton").step()


def step_with_other_numbers(copies):
    """Other sizes, counts and hyperparameters than `step_every_variant`'s, and a group for each tensor."""
    groups = [
        {"params": [CPU.param(*shape)], "lr": 1e-3 * (copy + 1), "use_muon": len(shape) == 2}
        for copy in range(copies)
        for shape in [(48, 200), (16, 16), (copy + 1,)]
    ]
    Muon(
        groups,
        momentum=0.5,
        cautious_weight_decay=True,
        max_grad_norm=3,
        skip_nonfinite=True,
        backend="triton",
    ).step()


def main(capability):
    driver = StandInDriver(capability)
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(TritonBackend, "__init__", return_value=None):  # which refuses CPU tensors
        step_every_variant()
        compiled = {name: [describe(f, kernel) for kernel in variants(f)] for name, f in kernels().items()}
        launches = []
        for copies in (1, 16):
            driver.launches = 0
            step_with_other_numbers(copies)
            launches.append(driver.launches)
    recompiled = sum(len(variants(f)) - len(compiled[name]) for name, f in kernels().items())
    print(json.dumps({"kernels": compiled, "launches": launches, "recompiled": recompiled}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
