"""A Triton driver for a GPU that is not there. Launches on CPU tensors compile for it, and do nothing.

Triton cannot both interpret and compile in one process, so what uses this runs as a program.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

# Each target's shared memory for one program, in KiB. sm_120 stands for the consumer cards.
GPUS = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
STREAM = 0x5EED


class Launch(NamedTuple):
    kernel: str
    stream: int
    programs: int
    arguments: tuple


class StandInDriver:
    def __init__(self, gpu):
        from triton.backends.compiler import GPUTarget

        self.launches = []
        self._target = GPUTarget("cuda", int(gpu[3:]), 32) if gpu[:3] == "sm_" else GPUTarget("hip", gpu, 64)
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (
                "module",
                None,
                0,
                0,
                1024,
            ),  # or each launch would load it again
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": GPUS[gpu] * 1024},
        )

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, *rest: self.launches.append(Launch(metadata.name, stream, x, rest))


@contextlib.contextmanager
def standing_in_for(gpu):
    import triton

    from fused_optim_kernels.triton import TritonBackend

    driver = StandInDriver(gpu)
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(TritonBackend, "__init__", return_value=None):  # which refuses CPU tensors
        yield driver


def report_of(module, *arguments):
    """Runs a module outside the interpreter, and returns the JSON that it prints."""
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "kernels"), *sys.path])
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(
        subprocess.run(command, cwd=root, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )
