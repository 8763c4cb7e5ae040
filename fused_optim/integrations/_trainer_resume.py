"""This loads the optimizer and the scheduler from a `Trainer`'s checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..common.param_groups import params_of, unwrapped
from ..resume import load_checkpoint
from ..state.matching import is_by_name
from ..types import Group
from .accelerate import is_fsdp1

_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0")  # the last two are FSDP2's


def resume(trainer: Any, checkpoint: str | None, *, keep_options: bool, stock: Callable[..., None]) -> None:
    """Stands in for the Trainer's `stock` method, which reads the whole checkpoint onto each GPU."""
    folder, accelerator = Path(checkpoint or ""), trainer.accelerator
    found = [folder / name for name in _OPTIMIZER_FILES if (folder / name).exists()]
    is_unusual = is_fsdp1(accelerator) or trainer.is_deepspeed_enabled or accelerator.device.type == "xla"
    if checkpoint is None or is_unusual or len(found) != 1 or not (folder / "scheduler.pt").is_file():
        if keep_options and checkpoint is not None and (is_unusual or len(found) > 1):
            raise ValueError(
                f"keep_options cannot be used with {checkpoint}, because the Trainer must load that "
                "checkpoint itself. It does so under FSDP1 and XLA, and if the folder has several optimizer "
                "files. Remove keep_options."
            )
        stock(trainer, checkpoint)
        return
    optimizer: Any = unwrapped(trainer.optimizer)
    if found[0].is_dir():
        load_checkpoint(optimizer, found[0], keep_options=keep_options)
    else:  # the ranks of a machine share the pages of a mapped file
        saved = torch.load(found[0], map_location="cpu", weights_only=True, mmap=True)
        optimizer.load_state_dict(_by_position(saved), keep_options=keep_options)
    schedule, groups = torch.load(folder / "scheduler.pt", weights_only=True), optimizer.param_groups
    if keep_options or len(schedule.get("_last_lr", groups)) != len(groups):
        schedule |= _lists_for(groups, trainer.lr_scheduler.state_dict())
    trainer.lr_scheduler.load_state_dict(schedule)
    if keep_options:
        _take_up_own_schedule(trainer.lr_scheduler, groups)


def _take_up_own_schedule(scheduler: Any, groups: list[Group]) -> None:
    """Sets the first resumed step's lr, which is so far the saved schedule's share of the peak."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # inside Accelerate's wrapper
    if isinstance(scheduler, LambdaLR):  # the Trainer's other schedules follow the loss, and not the step
        for group, peak, share in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas):
            group["lr"] = peak * share(scheduler.last_epoch)
        scheduler.load_state_dict(scheduler.state_dict() | {"_last_lr": [group["lr"] for group in groups]})


def _lists_for(groups: list[Group], live: dict[str, Any]) -> dict[str, Any]:
    """Returns those parts of a scheduler's state that have an item for each of the loaded groups."""
    lists: dict[str, Any] = {key: live[key] for key in ("lr_lambdas", "min_lrs") if key in live}
    for key, source in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if key in live:
            lists[key] = [group[source] for group in groups]
    return lists


def _by_position(saved: dict[str, Any]) -> dict[str, Any]:
    """Under FSDP2, a whole checkpoint has names in the place of the parameters' numbers."""
    if not is_by_name(saved["param_groups"]):
        return saved
    places = {name: place for place, name in enumerate(params_of(saved["param_groups"]))}
    groups = [
        {"param_names": group["params"]} | group | {"params": [places[name] for name in group["params"]]}
        for group in saved["param_groups"]
    ]
    return {"state": {places[name]: entry for name, entry in saved["state"].items()}, "param_groups": groups}
