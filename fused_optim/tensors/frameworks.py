"""This is all that the core asks of training frameworks. Each has a file in `integrations/`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from ..common import torch_private
from ..types import Group, Model

T = TypeVar("T")

WHOLE_SHAPE = "_fused_optim_whole_shape"
"""The template of a plain shard's state has the whole parameter's shape in this attribute."""


class Shard(NamedTuple):
    """This says how tensor parallelism has sharded a plain tensor.

    The whole has blocks along `dim`, such as Q, K and V, and a rank holds a chunk of each.
    """

    dim: int
    chunks: tuple[int, ...]  # their sizes in this rank's tensor
    ranks: tuple[int, ...] | None  # that hold the shards, if the framework says


class ShardedLayer(NamedTuple):
    """This describes the weight of a framework's tensor-parallel linear layer."""

    shards: tuple[int, int]  # how many the fan-out and the fan-in are divided into
    fused: Group | None = None  # its split, if that differs from the blocks of its `Shard`


class ParallelAttributes:
    """This reads the attributes by which a framework says where a plain tensor lies. The base has none."""

    is_own_expert = False  # other ranks hold other experts in its place
    is_copy = False  # it is stepped in the place of the model's parameter

    def shard(self) -> Shard | None:
        return None

    def expert_rank(self) -> int | None:
        return None

    def pipeline_size(self) -> int:
        return 1

    def tie(self) -> str | None:
        """Returns a name that all the copies of a tied weight share."""
        return None

    def stages_sharing(self, stage: set[int]) -> int:
        """Returns how many pipeline stages hold a copy. `stage` has the ranks of this one."""
        return 1


class Framework:
    """A framework overrides the questions that it can answer, and joins `FRAMEWORKS` when it is imported."""

    # Sharding

    def attributes_of(self, param: Tensor) -> ParallelAttributes | None:
        return None

    def why_flattened(self, param: Tensor) -> str | None:
        """Says who has made this tensor a stretch of flattened weights, and which setting avoids that."""
        return None

    def process_groups(self, model: Model) -> dict[str, Any] | None:
        """Returns the groups that a model of plain tensors knows, as the optimizers' arguments."""
        return None

    # Grouping

    def sharded_layer(self, layer: nn.Module, label: str, weight: Tensor) -> ShardedLayer | None:
        return None

    def borrowed_weight(self, parent: nn.Module, label: str) -> Tensor | None:
        """Returns the embedding's weight, if the child of this label is a head that is handed it."""
        return None

    def read_params(self, params: Any, *, route: bool, muon: bool) -> tuple[Model | None, Any] | None:
        """Returns the model, if it is wanted, and the groups behind what the framework gave a constructor."""
        return None

    def read_group(self, group: Group, *, muon: bool, mup: bool) -> Group | None:
        """Turns one of the framework's groups into one of torch's."""
        return None

    # The step

    def before_step(self, params: Sequence[Tensor]) -> dict[Hashable, Callable[[], None]] | None:
        """Returns what must run to complete these parameters' gradients. Equal keys run once."""
        return None


FRAMEWORKS: list[Framework] = []

_NO_ATTRIBUTES = ParallelAttributes()


def ask(question: Callable[[Framework], T | None]) -> T | None:
    """Returns the first answer that any framework gives."""
    return next((answer for answer in map(question, FRAMEWORKS) if answer is not None), None)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_alone() -> bool:
    return not is_distributed() or dist.get_world_size() == 1


def attributes_of(param: Tensor) -> ParallelAttributes:
    if not vars(param):  # as most have none
        return _NO_ATTRIBUTES
    return ask(lambda framework: framework.attributes_of(param)) or _NO_ATTRIBUTES


def shard_of(param: Tensor) -> Shard | None:
    """A model without tensor parallelism may also have one, of a single rank."""
    return attributes_of(param).shard()


def is_own_expert(param: Tensor) -> bool:
    return attributes_of(param).is_own_expert


def flat_partition(param: Tensor) -> str | None:
    cause = ask(lambda framework: framework.why_flattened(param))
    if cause is None and torch_private.is_flattened_by_fsdp1(param):
        return "FSDP1 has flattened it. Use FSDP2 (fully_shard, or in a config strategy: fsdp2)"
    return cause


def before_step(params: Sequence[Tensor]) -> dict[Hashable, Callable[[], None]]:
    return ask(lambda framework: framework.before_step(params)) or {}


def torch_group(group: Group, *, muon: bool, mup: bool = False) -> Group:
    return ask(lambda framework: framework.read_group(group, muon=muon, mup=mup)) or group
