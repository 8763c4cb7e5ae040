"""This works out the memory that an optimizer's parameters need in training, and allocates none of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fused_optim_kernels import select_backend
from fused_optim_kernels.interface import STEP_WIDTH, Backend
from fused_optim_kernels.table import Formats, Operand, Region, Segment

from ..algorithms import MatrixAlgorithm
from ..common.param_groups import Group, list_params, param_name
from ..engine.run_state import RunState
from ..optimizer import FusedOptimizer
from ..planning.hyperparameters import OptionReader
from ..planning.matrices import alone
from ..planning.operands import LocalParam, ParamInfo
from ..planning.planner import directed_tasks
from ..planning.scratch import Scratch
from ..planning.tasks import local_tasks
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from ..tensors.sharding import Sharding

_META = torch.device("meta")


class Memory(NamedTuple):
    """These are bytes in this process, on all its devices together."""

    weights: int
    gradients: int
    state: int
    scratch: int

    def __str__(self) -> str:
        parts = " + ".join(f"{name} {readable(size)}" for name, size in self._asdict().items())
        return f"{readable(sum(self))} = {parts}"


def readable(size: float) -> str:
    """Returns a number of bytes in the largest unit that fits, as in `1.50 GiB`."""
    if size < 1024:
        return f"{size} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        size /= 1024
        if round(size, 2) < 1024:
            break
    return f"{size:.2f} {unit}"


def weight_bytes(params: Iterable[Tensor]) -> int:
    return sum(dtensor.local(param).nbytes for param in params)


def gradient_bytes(params: Iterable[Tensor]) -> int:
    total = 0
    for param in (param for param in params if param.requires_grad):
        grad = gradient_of(param)
        dtype = grad.dtype if grad is not None else param.grad_dtype or param.dtype
        total += dtensor.local(param).numel() * dtype.itemsize
    return total


def state_bytes(optimizer: Optimizer, group: Group, index: int) -> int:
    """Returns a group's state. Ours counts at the size that it will have, and another's as it is now."""
    if isinstance(optimizer, FusedOptimizer):
        named = ((param, param_name(group, index, place)) for place, param in enumerate(group["params"]))
        store = optimizer._runtime.run.store
        entries = [store.preview(param, name, group) for param, name in named if not is_lazy(param)]
    else:
        entries = [optimizer.state.get(param, {}) for param in group["params"]]
    values = (dtensor.local(value) for entry in entries for value in entry.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def device_for_meta() -> torch.device:
    """Returns the device for which a model on the meta device is planned."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def scratch_bytes(run: RunState) -> int:
    """Returns the workspaces of a step in one process. It plans that step, for tensors without values."""
    reader = OptionReader(run.algorithms, run.settings)
    hyper, by_device = reader.read(run.groups), defaultdict[torch.device, list[ParamInfo]](list)
    for position, (param, name, group) in enumerate(list_params(run.groups)):
        algorithm = hyper.algorithms[group]
        needs_workspace = isinstance(algorithm, MatrixAlgorithm) or algorithm.RULE
        if needs_workspace and param.requires_grad and not is_lazy(param):
            device = device_for_meta() if param.is_meta else dtensor.local(param).device
            twin = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype, device=_META)
            by_device[device].append(
                ParamInfo(twin, name, position, group, algorithm, Sharding.alone(twin), 0)
            )
    total = 0
    for device, infos in by_device.items():
        backend = select_backend(device, hyper.backend)
        params, cap = (
            _local_params(run, infos, backend),
            int(min(hyper.workspace_cap, backend.largest_batch(device))),
        )
        tasks = directed_tasks(params, cap, alone) + local_tasks(params, cap)
        total += max((task.workspace_bytes for task in tasks), default=0)
    return total


def _local_params(run: RunState, infos: Sequence[ParamInfo], backend: Backend) -> list[LocalParam]:
    """Describes parameters as a plan does, with all their tensors laid out like the weight."""
    scratch, scalars, found = Scratch(_META), torch.empty(len(infos), STEP_WIDTH, device=_META), []
    for number, info in enumerate(infos):
        twin = torch.view_as_real(info.param) if info.param.is_complex() else info.param
        formats: Formats = {Operand.PARAM: twin.dtype, Operand.GRAD: twin.dtype}
        lines = {}
        for format in run.store.precision.formats(info.algorithm.slots, info.param):
            if format.operand is None:
                lines[format.key] = Region(0, 0, format.like(twin).stride()), format.dtype
            else:
                formats[format.operand] = format.kernel_format(format.dtype.to_real())
        whole = Segment(number, tuple(twin.shape), dict.fromkeys(formats, Region(0, 0, twin.stride())), 0)
        found.append(LocalParam(info, whole, formats, lines, _META, backend, scratch, scalars))
    return found
