"""Reads whether tuning is on, off or pinned, and lets the ranks come to the same answers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..common import validate

MODE_VARIABLE = "FUSED_OPTIM_TUNING"

_SPELLINGS = dict.fromkeys(("", "1", "true", "yes"), "on") | dict.fromkeys(("0", "false", "no"), "off")
_STORE_PREFIX = "fused_optim/tuning/"

_modes: list[str] = []  # those that this process has planned in, in turn


def _read_mode() -> str:
    given = os.environ.get(MODE_VARIABLE, "").strip().lower()
    mode: str = validate.choice(MODE_VARIABLE, _SPELLINGS.get(given, given), ("on", "off", "pinned"))
    return mode


@contextmanager
def unpinned() -> Iterator[None]:
    """Turns pinned tuning off inside the block."""
    given = os.environ.get(MODE_VARIABLE)
    if given and _read_mode() == "pinned":
        os.environ[MODE_VARIABLE] = "off"
    try:
        yield
    finally:
        if given:
            os.environ[MODE_VARIABLE] = given


def current_mode() -> str:
    mode = _read_mode()
    return "off" if mode == "on" and torch.are_deterministic_algorithms_enabled() else mode


def first_proposed(key: str, proposal: str) -> str | None:
    """Returns what the first rank to get here proposed, or `None` if the ranks have no store to agree in.

    This is no collective. So it serves ranks that own different matrices, and replicas under DDP, of which
    the optimizer knows nothing.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return proposal
    if dist.get_backend() in ("mpi", "fake"):
        return None
    assert dist.group.WORLD
    return dist.group.WORLD.get_group_store().compare_set(_STORE_PREFIX + key, "", proposal).decode()


def is_first_rank_to(task: str) -> bool:
    """Returns whether this rank asked for the task before any other did."""
    rank = str(dist.get_rank() if dist.is_available() and dist.is_initialized() else 0)
    return first_proposed(f"rank to {task}", rank) == rank


def ranks_can_agree(mode: str) -> bool:
    """Returns whether the ranks share a store. Raises unless all have changed their modes alike."""
    if (first := first_proposed(f"mode/{len(_modes)}", mode)) not in (mode, None):
        raise RuntimeError(
            f"Tuning is {mode!r} here, but {first!r} on another rank, so replicas would drift apart. Set "
            f"{MODE_VARIABLE} and torch.use_deterministic_algorithms to the same values on every rank."
        )
    return first is not None


def begin_plan() -> str:
    """Returns the mode, and notes if it has changed."""
    if _modes[-1:] != [mode := current_mode()]:
        _modes.append(mode)
    return mode
