"""This is `python -m fused_optim run`: an unchanged script, with our optimizer in each of its Trainers."""

import functools
import importlib.util
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .transformers import Setup

_TRAINERS_MODULE = "transformers.trainer"
_LAUNCHERS = ("torchrun", "deepspeed")
_ON_RANKS = "For several processes, use: torchrun --nproc-per-node N -m fused_optim run SCRIPT"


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
    _refuse_launchers()
    sys.argv = [target, *arguments]
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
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


def _refuse_launchers() -> None:
    """Stops a script that hands its work to new ranks, which would train to the end without our optimizer."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def checked(process: Any, args: Any, *more: Any, **keywords: Any) -> None:
        words = os.fsdecode(args).split() if isinstance(args, str | bytes | os.PathLike) else list(args)
        program = [Path(os.fsdecode(word)).name for word in words[:2]]
        is_launcher = program == ["accelerate", "launch"] or any(name in _LAUNCHERS for name in program[:1])
        is_rank = "LOCAL_RANK" in (keywords.get("env") or ()) and "LOCAL_RANK" not in os.environ
        if is_launcher or is_rank:
            raise SystemExit(
                "fused_optim: this program starts its training in other processes, which would not get our "
                f"optimizer. Name the script or module that those run. {_ON_RANKS}"
            )
        start(process, args if isinstance(args, str | bytes | os.PathLike) else words, *more, **keywords)

    subprocess.Popen.__init__ = checked  # type: ignore[method-assign, assignment]
