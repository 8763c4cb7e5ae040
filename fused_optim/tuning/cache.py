"""Caches tuning's choices, in a folder for each GPU model and library versions, and a file for each shape.

A file is replaced whole, so any number of processes can share the folder.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fused_optim_kernels.introspection import warn
from fused_optim_kernels.restarts import Polynomial

FOLDER_VARIABLE = "FUSED_OPTIM_TUNING_DIR"

_KERNELS = 2  # raise it when a method's speed or bits change
_LARGEST_FILE = 2**16
_UNREADABLE = (OSError, ValueError, RecursionError)


class ShapeClass(NamedTuple):
    """A ShapeClass is the batches that share a method. It omits their count, which varies with the ranks."""

    rows: int
    columns: int
    dtype: torch.dtype
    steps: tuple[Polynomial, ...]

    @property
    def label(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.rows}x{self.columns} {dtype} with ns_steps={len(self.steps)}"


class Choice(NamedTuple):
    """A Choice is the method that was chosen for one shape class."""

    method: str
    seconds: dict[str, float]  # of each method that was timed


_in_memory: dict[Path, Choice] = {}  # so that a process never changes its mind, whatever the disk does
_warned: set[tuple[Path, str]] = set()


def _platform(device: torch.device) -> dict[str, str]:
    import triton  # only its backend has a choice

    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": str(torch.__version__),
        "toolkit": str(torch.version.cuda or torch.version.hip),
        "triton": triton.__version__,
        "kernels": str(_KERNELS),
    }


def _file_name(label: str, identity: object) -> str:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return f"{re.sub('[^A-Za-z0-9]+', '-', label)}-{digest}"


class Cache:
    """A Cache is one device's folder of tuning results."""

    def __init__(self, device: torch.device):
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fused_optim")
        root = os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or default)
        self._platform = _platform(device)
        self.folder = Path(root, _file_name(self._platform["device"], self._platform))

    def key(self, shape: ShapeClass) -> str:
        """Returns a key for the shape that is the same on every machine with this GPU and these versions."""
        return f"{self.folder.name}/{self._path(shape).stem}"

    def _path(self, shape: ShapeClass) -> Path:
        return self.folder / f"{_file_name(shape.label, tuple(shape))}.json"

    def _heading(self, shape: ShapeClass) -> dict[str, Any]:
        return {"platform": self._platform, "shape": shape.label, "steps": list(map(list, shape.steps))}

    def load(self, shape: ShapeClass, methods: Collection[str], must_exist: bool) -> Choice | None:
        path = self._path(shape)
        if path in _in_memory:
            return _in_memory[path]
        try:
            _, choice = _read(path, self._heading(shape))
            if choice.method not in methods:
                raise ValueError(
                    f"{choice.method!r} is not one of this shape's methods, {', '.join(methods)}"
                )
            _in_memory[path] = choice
        except _UNREADABLE as error:
            if must_exist:
                raise RuntimeError(
                    f"Tuning is pinned, but there is no choice for {shape.label} on {self._platform} in "
                    f"{path}: {error}. Take one step with FUSED_OPTIM_TUNING=on to record that choice."
                ) from None
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                self.warn_once(
                    "read",
                    f"Ignoring the tuning file {path} and any like it, and timing the kernels again: "
                    f"{error}.",
                )
        return _in_memory.get(path)

    def others(self, shapes: Iterable[ShapeClass]) -> tuple[list[tuple[str, Choice]], list[str]]:
        """Returns the labels and choices of all shapes except these, and what is wrong with any file."""
        choices, problems = [], []
        for path in sorted(set(self.folder.glob("*.json")) - set(map(self._path, shapes))):
            try:
                choices.append(_read(path, {"platform": self._platform}))
            except _UNREADABLE as error:
                problems.append(f"{path.name}: unusable ({error})")
        return choices, problems

    def save(self, shape: ShapeClass, choice: Choice) -> None:
        path = self._path(shape)
        _in_memory[path] = choice
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._heading(shape) | choice._asdict(), indent=1), encoding="utf-8")
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            self.warn_once(
                "write",
                f"The tuning cache cannot be written ({error}). Training goes on, but the next run will time "
                f"the kernels again, and may choose others. Set {FOLDER_VARIABLE} to a writable folder.",
            )

    def warn_once(self, kind: str, message: str) -> None:
        if (self.folder, kind) not in _warned:
            _warned.add((self.folder, kind))
            warn(message)


def _read(path: Path, heading: dict[str, Any]) -> tuple[str, Choice]:
    """Returns a file's label and choice. Raises unless the file has this heading."""
    with path.open("rb") as file:
        saved = json.loads(file.read(_LARGEST_FILE))
    if not isinstance(saved, dict) or not {*heading, "shape", "method"} <= saved.keys():
        raise ValueError("it is not a tuning file")
    for key, value in heading.items():
        if saved[key] != value:
            raise ValueError(f"it has a different {key!r}")
    seconds = saved.get("seconds", {})
    if not isinstance(seconds, dict) or not all(isinstance(one, float) for one in seconds.values()):
        raise ValueError("its timings are not seconds")
    return str(saved["shape"]), Choice(str(saved["method"]), seconds)
