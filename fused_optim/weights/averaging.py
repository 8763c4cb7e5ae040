"""This puts the moving averages in the place of the weights, for a while."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..algorithms.slots import AVERAGE
from ..engine.runtime import Runtime
from ..groups.model_tree import ModelTree, Statistics, class_names, has_statistics
from ..tensors import dtensor, frameworks
from ..types import Model

_KEEP = "If the layer is in eval mode while the model trains, pass keep_statistics=True."


class _Original(NamedTuple):
    """This is a weight or a buffer as the block found it. A cast or a move leaves `alias` alone."""

    name: str
    tensor: Tensor
    alias: Tensor
    copy: Tensor | None  # if the block writes to it

    @classmethod
    @torch.inference_mode(False)
    def of(cls, name: str, tensor: Tensor, *, is_written: bool) -> "_Original":
        alias = dtensor.local(tensor).detach()
        return cls(name, tensor, alias, alias.clone() if is_written else None)

    def restore(self) -> None:
        if dtensor.local(self.tensor).dtype != self.alias.dtype and not dtensor.is_dtensor(self.tensor):
            self.tensor.data = self.alias
        if self.copy is not None or dtensor.local(self.tensor).data_ptr() != self.alias.data_ptr():
            _write(self.tensor, self.alias if self.copy is None else self.copy)


@contextmanager
def averaged(runtimes: Sequence[Runtime], model: Model | None, keep_statistics: bool) -> Iterator[None]:
    averages = _averages(runtimes)
    known = [one.run.model_info.statistics for one in runtimes if one.run.model_info]
    statistics = ModelTree(model).statistics() if model is not None else next(iter(known), {})
    weights = [(name, param) for runtime in runtimes for param, name, _ in runtime.params()]
    originals = [_Original.of(name, param, is_written=param in averages) for name, param in weights]
    buffers = {layer: _originals(layer, table) for layer, (_, table) in statistics.items()}
    try:
        for runtime in runtimes:
            runtime.averaged = next((name for name, param in weights if param in averages), None)
        _put_in(averages)
        with _watching_modules(statistics, {} if keep_statistics else averages):
            yield
        problem = _why_cast(originals) or (not keep_statistics and _why_stale(statistics, buffers))
    finally:
        interrupt = None
        while True:  # Ctrl-C must wait until the weights are back
            try:
                _restore(runtimes, originals, statistics, buffers)
                break
            except KeyboardInterrupt as caught:
                interrupt = caught
        if interrupt:
            raise interrupt
    if problem:
        raise RuntimeError(problem)


def _averages(runtimes: Sequence[Runtime]) -> dict[Tensor, Any]:
    found = {}
    for runtime in runtimes:
        runtime.run.store.complete(runtime.run.groups)
        for param, name, group in runtime.params():
            average = runtime.run.store.entries.get(param, {}).get(AVERAGE.key)
            if group.get(AVERAGE.only_with or "") is not None and average is not None:
                if frameworks.flat_partition(param) or frameworks.attributes_of(param).is_copy:
                    raise ValueError(
                        f"{name} is a framework's own copy of the weights, which the model does not read, so "
                        "averaged() cannot put the averages into the model."
                    )
                found[param] = average
    if not found and any(next(runtime.params(), None) for runtime in runtimes):
        raise ValueError(
            "averaged() needs moving averages of the weights. Build the optimizer with ema_decay, such as "
            "0.999."
        )
    return found


def _originals(layer: str, buffers: Mapping[str, Tensor | None]) -> dict[str, _Original]:
    return {key: _Original.of(layer, one, is_written=True) for key, one in buffers.items() if one is not None}


def _put_in(averages: Mapping[Tensor, Any]) -> None:
    for param, average in averages.items():
        is_zero = dtensor.is_dtensor(average) and not dtensor.is_dtensor(param)
        whole = average.to(dtensor.local(param).device).full_tensor() if is_zero else average
        _write(param, dtensor.local(whole))


def _restore(
    runtimes: Sequence[Runtime],
    weights: Sequence[_Original],
    statistics: Statistics,
    buffers: Mapping[str, Mapping[str, _Original]],
) -> None:
    for original in weights:
        original.restore()
    for layer, (_, table) in statistics.items():
        for key, original in buffers[layer].items():
            original.restore()
            table[key] = original.tensor.to(table[key].device)  # a cast or a move has put another there
    for runtime in runtimes:
        runtime.averaged = None


def _why_cast(weights: Sequence[_Original]) -> str | None:
    for name, tensor, alias, _ in weights:
        if (dtype := dtensor.local(tensor).dtype) != alias.dtype:
            return (
                f"{name} was cast from {alias.dtype} to {dtype} inside averaged(). The optimizer's weights "
                "have been restored, but the rest of the model has not. Cast a copy of the model, or its "
                "state_dict(), instead."
            )
    return None


def _why_stale(statistics: Statistics, buffers: Mapping[str, Mapping[str, _Original]]) -> str | None:
    for layer, (params, table) in statistics.items():
        weight, before = params.get("weight"), buffers[layer]["running_mean"].copy
        assert before is not None
        is_frozen = weight is not None and not weight.requires_grad
        if not is_frozen and torch.equal(before, dtensor.local(table["running_mean"]).to(before)):
            return (
                f"Inside averaged(), {layer} kept the running statistics of the training weights, which do "
                "not match the averaged weights. Begin the block with torch.optim.swa_utils.update_bn(). "
                f"{_KEEP}"
            )
    return None


def _write(param: Tensor, values: Tensor) -> None:
    """Writes only the weight. Its master fits it again once it is back."""
    own = dtensor.local(param).detach()
    own.copy_(values.reshape(own.shape))
    torch.autograd.graph.increment_version(param)


@contextmanager
def _watching_modules(statistics: Statistics, averages: Mapping[Tensor, Any]) -> Iterator[None]:
    """Has FSDP2 drop the weights that it has gathered, and finds norms of a model that we were not given."""
    seen: dict[int, Any] = {}
    known = {id(params.get("weight")) for params, _ in statistics.values()}

    def watch(module: nn.Module, _: object) -> None:
        if id(module) not in seen and "FSDPModule" in class_names(module):
            seen[id(module)] = module
            seen[id(module)].reshard()
        weight: Any = getattr(module, "weight", None) if has_statistics(module) else None
        if weight in averages and weight.requires_grad and id(weight) not in known:
            raise RuntimeError(
                f"{module} has running statistics, which would not match the averaged weights. Call "
                f"averaged(model), and begin the block with torch.optim.swa_utils.update_bn(). {_KEEP}"
            )

    try:
        with nn.modules.module.register_module_forward_pre_hook(watch):
            yield
    finally:
        for module in seen.values():
            module.reshard()
