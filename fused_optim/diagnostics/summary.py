"""This writes the lines above `describe`'s table: the memory, and what the reader should know beside it."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fused_optim_kernels.streaming import BUFFERS, buffer_bytes

from ..common import torch_private
from ..common.param_groups import first_of, param_name
from ..engine.run_state import RunState
from ..groups.model_tree import ModelTree
from ..optimizer import FusedOptimizer
from ..tensors import dtensor
from ..types import Model
from . import memory


def summary(children: Sequence[Optimizer], model: Model | None, state_bytes: int) -> list[str]:
    """Returns the line of memory, and then any notes."""
    groups = [group for child in children for group in child.param_groups]
    runs = [child._runtime.run for child in children if isinstance(child, FusedOptimizer)]
    held = {id(p): (param_name(g, i, n), p) for i, g in enumerate(groups) for n, p in enumerate(g["params"])}
    in_model = _of_the_model(model) if model is not None else held | _left_out(runs)
    params = [param for _, param in in_model.values() if not is_lazy(param)]
    scratch, notes = _scratch(runs, params)
    if any(run.store.streams for run in runs):
        buffers = memory.readable(BUFFERS * buffer_bytes(state_bytes))
        notes.append(f"The state is in host memory. A GPU holds {buffers} of buffers instead.")
    total = memory.Memory(memory.weight_bytes(params), memory.gradient_bytes(params), state_bytes, scratch)

    if model is None and not any(run.model_info for run in runs):
        notes.append("Only the optimizer's own parameters are counted. Pass the model to count them all.")
    if len(params) < len(in_model):
        notes.append("Parameters that are not initialised yet are not counted.")
    if len(runs) < len(children):
        notes.append(
            "For another library's optimizer, only the state that it has allocated so far is counted."
        )
    return [f"memory: {total}", *notes, *_faults(held, in_model)]


def _of_the_model(model: Model) -> dict[int, tuple[str, Tensor]]:
    shards = torch_private.fsdp2_shards_by_gathered_id()
    named = ((weight.name, shards.get(key, weight.param)) for key, weight in ModelTree(model).weights.items())
    return {id(param): (name, param) for name, param in named}


def _left_out(runs: Sequence[RunState]) -> dict[int, tuple[str, Tensor]]:
    return {id(param): (name, param) for run in runs for name, param in run.absent().items()}


def _scratch(runs: Sequence[RunState], params: Sequence[Tensor]) -> tuple[int, list[str]]:
    try:
        size = sum(map(memory.scratch_bytes, runs))
    except (ValueError, RuntimeError) as error:  # the table must still show the options that cause it
        return 0, [f"Scratch is not counted, because a step would raise: {error}"]
    notes = []
    has_ranks = any(run.parallelism.stage for run in runs) or any(map(dtensor.is_dtensor, params))
    if has_ranks and (size or any(run.parallelism.divides_state for run in runs)):
        notes.append(
            "Scratch memory is estimated for a single process. On several ranks, Muon also needs "
            "buffers for its messages."
        )
    if size and any(param.is_meta for param in params) and memory.device_for_meta().type == "cpu":
        notes.append(
            "Scratch memory is estimated for this CPU. A GPU processes larger batches of matrices, up to "
            "max_workspace_bytes."
        )
    return size, notes


def _faults(held: dict[int, tuple[str, Tensor]], in_model: dict[int, tuple[str, Tensor]]) -> list[str]:
    """Returns a line for each thing that would keep some of the model from training."""
    lines = []
    if lacking := [
        name for key, (name, param) in in_model.items() if param.requires_grad and key not in held
    ]:
        lines.append(f"Trainable, but not in this optimizer: {first_of(lacking)}.")
    if stray := [name for key, (name, _) in held.items() if key not in in_model]:
        lines.append(f"In this optimizer, but not in the model: {first_of(stray)}.")
    if set(lacking) & set(stray):
        lines.append("A name in both lists was replaced after the optimizer was built. Build it again.")
    return lines
