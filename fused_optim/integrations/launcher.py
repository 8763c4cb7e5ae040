"""This is `python -m fused_optim run`: an unchanged script, with our optimizer in each of its Trainers."""

import functools
import importlib.util
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .transformers import Setup

_TRAINERS_MODULE = "transformers.trainer"
_ON_RANKS = "For several processes, use: torchrun --nproc-per-node N -m fused_optim run SCRIPT"
# These commands hand the training to new processes, which would run to the end without our optimizer.
_FRONT_ENDS = {
    ("trl", "trl.cli", "trl.cli.main"): "Run its script, as in: -m trl.scripts.sft --config CONFIG",
    ("llamafactory-cli", "lmf", "llamafactory.cli"): "Run its script: -m llamafactory.launcher CONFIG",
    ("axolotl", "axolotl.cli.main"): "Use the plugin fused_optim.integrations.axolotl.Plugin instead.",
    ("swift", "swift.cli.main"): "Use the external plugin fused_optim.integrations.swift instead.",
    ("torchrun", "torch.distributed.run", "accelerate", "deepspeed"): _ON_RANKS,
}


def check_target(target: str, *, is_module: bool) -> None:
    """Raises unless `run` can put our optimizer into this script or module."""
    for names, advice in _FRONT_ENDS.items():
        if Path(target).name in names:
            raise ValueError(
                f"{target} trains in other processes, which would not get our optimizer. {advice}"
            )
    if not (is_module or Path(target).is_file()):
        raise ValueError(f"there is no file {target!r}. For a module, put -m before its name.")


def run(target: str, arguments: Sequence[str], options: Mapping[str, Any], *, is_module: bool) -> None:
    """Runs a script or a module as `python` would. It exits with a message if that made no Trainer."""
    made = 0

    def patch(module: ModuleType) -> None:
        initialise = module.Trainer.__init__

        @functools.wraps(initialise)
        def with_our_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal made
            initialise(trainer, *args, **kwargs)
            Setup(trainer, options, is_from_config=True)
            made += 1

        module.Trainer.__init__ = with_our_optimizer

    if _TRAINERS_MODULE in sys.modules:
        patch(sys.modules[_TRAINERS_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport(_TRAINERS_MODULE, patch))
    sys.argv = [target, *arguments]
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            if not getattr(sys.flags, "safe_path", False):  # `python -P` adds no folder
                sys.path[0] = str(Path(target).resolve().parent)
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        if stop.code or not {"-h", "--help"}.isdisjoint(arguments):
            raise
    if not made:
        raise SystemExit(
            f"fused_optim: {target} made no transformers.Trainer in this process, so our optimizer was not "
            f"used. {_ON_RANKS}"
        )


class _AfterImport:
    """This finder calls a function on a module once the script has imported it.

    Importing transformers first would undo a script that sets `HF_HOME`, say, before its own imports.
    """

    def __init__(self, name: str, then: Callable[[ModuleType], None]):
        self._name, self._then = name, then
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]
