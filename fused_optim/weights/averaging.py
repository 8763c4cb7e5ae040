"""This puts the moving averages in the place of the weights, for a while."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..algorithms.slots import AVERAGE
from ..engine.runtime import Runtime
from ..groups.model_tree import class_names
from ..tensors import dtensor, frameworks


@contextmanager
def averaged(runtimes: Sequence[Runtime]) -> Iterator[None]:
    found = []
    for runtime in runtimes:
        runtime.run.store.complete(runtime.run.groups)
        for param, name, group in runtime.params():
            average = runtime.run.store.entries.get(param, {}).get(AVERAGE.key)
            if group.get(AVERAGE.only_with or "") is not None and average is not None:
                if frameworks.flat_partition(param) or frameworks.attributes_of(param).is_copy:
                    raise ValueError(
                        f"{name} is a framework's own copy of the weights, which the model does not read."
                    )
                found.append((runtime, param, name, average))
    if not found and any(next(runtime.params(), None) for runtime in runtimes):
        raise ValueError("averaged() needs averages. Build the optimizer with ema_decay, such as 0.999.")

    with ExitStack() as undo:
        undo.enter_context(_gathered_afresh())
        for runtime, param, name, average in found:
            with torch.inference_mode(False):
                undo.callback(_write, param, dtensor.local(param).detach().clone())
            undo.callback(setattr, runtime, "averaged", runtime.averaged)
            runtime.averaged = runtime.averaged or name
            is_zero = dtensor.is_dtensor(average) and not dtensor.is_dtensor(param)
            whole = average.to(dtensor.local(param).device).full_tensor() if is_zero else average
            _write(param, dtensor.local(whole))
        yield


def _write(param: Tensor, values: Tensor) -> None:
    """Writes only the weight. Its master fits it again once it is back."""
    own = dtensor.local(param).detach()
    own.copy_(values.reshape(own.shape))
    torch.autograd.graph.increment_version(param)


@contextmanager
def _gathered_afresh() -> Iterator[None]:
    """Has FSDP2 drop the weights that it has gathered, which it would otherwise go on using."""
    seen: dict[int, Any] = {}

    def reshard_once(module: nn.Module, _: object) -> None:
        if id(module) not in seen and "FSDPModule" in class_names(module):
            seen[id(module)] = module
            seen[id(module)].reshard()

    try:
        with nn.modules.module.register_module_forward_pre_hook(reshard_once):
            yield
    finally:
        for module in seen.values():
            module.reshard()
