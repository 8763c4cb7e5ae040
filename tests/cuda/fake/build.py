"""Builds the fake CUDA library, and keeps it until its sources or torch change."""

import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent
_CACHE = _SOURCES.parents[2] / ".pytest_cache" / "fake_cuda"
_NAME = "libcuda.so.1"  # under the driver's name, it is also what Triton and torch get from dlopen


def _include_folders():
    """CUDA's headers come with torch's wheel. They need `crt/`, which comes with Triton's."""
    site = Path(torch.__file__).parents[1]
    triton = Path(importlib.util.find_spec("triton").origin).parent
    return [site / "nvidia/cu13/include", triton / "backends/nvidia/include"]


def obstacle():
    """Returns the reason why the library cannot work on this machine, or `None`."""
    if sys.platform != "linux":
        return "the fake CUDA needs Linux"
    if not shutil.which("g++"):
        return "the fake CUDA needs g++"
    if not (torch.version.cuda or "").startswith("13."):
        return f"the fake CUDA needs the CUDA 13 build of torch, and this is {torch.__version__}"
    if not importlib.util.find_spec("triton"):
        return "the fake CUDA needs Triton"
    for folder in _include_folders():
        if not folder.is_dir():
            return f"the fake CUDA needs the headers that pip installs in {folder}"
    return None


def _unsupported_calls():
    """Every call of the driver must link. Those that driver.cpp does not define return "not supported"."""
    header = (_include_folders()[0] / "cuda.h").read_text(encoding="utf-8")
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    lines = [f'extern "C" int {name}() __attribute__((weak, alias("unsupported")));' for name in names]
    return "\n".join(['extern "C" int unsupported() { return 801; }', *lines])


def library():
    """Returns the path of the library, which is built if the cache lacks it."""
    digest = hashlib.sha256(torch.__version__.encode())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h"), Path(__file__)]):
        digest.update(source.read_bytes())
    path = _CACHE / digest.hexdigest()[:16] / _NAME
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            unsupported, built = Path(scratch, "unsupported.cpp"), Path(scratch, _NAME)
            unsupported.write_text(_unsupported_calls())
            command = ["g++", "-std=c++17", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}"]
            command += ["-Wl,-Bsymbolic"]  # its helpers have short names, which other libraries may have too
            command += [f"-isystem{folder}" for folder in _include_folders()]
            subprocess.run([*command, *_SOURCES.glob("*.cpp"), unsupported, "-ldl", "-o", built], check=True)
            built.replace(path)  # in one step, since another worker may be building it too
    return path
