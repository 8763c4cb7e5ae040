"""This checks that FSDP2 gives the experts' gradients the size of the other layers'."""

from ..common import torch_private
from ..groups.model_tree import ModelTree
from ..tensors import frameworks
from ..tensors.meshes import EXPERT_DIMS, is_expert
from ..types import Model


def check_divide_factors(model: Model) -> None:
    """An expert's gradient sums the tokens of all ranks, so it must be divided as a dense one is."""
    if not (frameworks.is_distributed() and (divisors := torch_private.fsdp2_divisors())):
        return
    sharded = [weight for weight in ModelTree(model).weights.values() if id(weight.param) in divisors]
    dense = {divisors[id(one.param)] for one in sharded if not is_expert(one.param, EXPERT_DIMS)}
    for weight in sharded if dense else ():
        if (divisor := divisors[id(weight.param)]) not in dense:
            wanted = max(dense)
            raise ValueError(
                f"{weight.name}: FSDP2 divides this expert's gradient by {divisor:g}, but the other layers' "
                f"by {wanted:g}. Before building the optimizer, call set_gradient_divide_factor({wanted:g}) "
                "on the experts. If their FSDP mesh has one rank, do not force sums or reduce in float16, "
                "since torch then divides twice."
            )
