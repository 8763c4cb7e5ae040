"""Loads real text that every machine has: the sources of Python's own library."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor


def load_text() -> tuple[Tensor, Tensor]:
    """Returns training and held-out bytes. Whole files are held out, one in ten."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    if len(files) < 20:
        raise RuntimeError(
            f"The demo trains on Python's library sources, but {folder} has {len(files)} source files."
        )
    held_out = files[5::10]
    del files[5::10]
    return _joined(files), _joined(held_out)


def _joined(files: list[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(files), dtype=torch.uint8)


def sample_windows(text: Tensor, count: int, length: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - length, (count, 1), generator=generator)
    return text[starts + torch.arange(length)].long()
