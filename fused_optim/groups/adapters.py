"""Finds the LoRA pairs that `algorithm="polora"` is for, and checks the groups that have it."""

from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import PoloraAlgorithm, lora_pairs
from ..algorithms.selection import algorithm_of
from ..common.param_groups import Group, first_of, list_params
from ..common.schedulers import peak_lr
from .layers import expert_counts
from .model_tree import Weight

_LARGEST_USUAL_LR = 0.01  # of the other algorithms. PoLoRA's is mostly above it.


def _is_of_experts(weight: Weight) -> bool:
    """peft keeps the factors of all a layer's experts in one pair of matrices, whose product is no update."""
    layers = (node.module for site in weight.sites for node in site.node.lineage())
    return any(hasattr(layer, "lora_A") and max(expert_counts(layer), default=1) > 1 for layer in layers)


def paired_names(weights: Sequence[Weight]) -> set[str]:
    """Returns the names of the factors whose partner is trained or frozen with them."""
    by_name = {weight.name: weight for weight in weights if not is_lazy(weight.param)}
    found = lora_pairs.find_pairs({name: weight.param.shape for name, weight in by_name.items()})
    pairs = [(by_name[first], by_name[second]) for first, second in found.items()]
    usable = [
        (a, b) for a, b in pairs if a.param.requires_grad == b.param.requires_grad and not _is_of_experts(a)
    ]
    if weights and not usable:
        raise ValueError(
            f'algorithm="polora" is for LoRA pairs ({lora_pairs.NAMES}), but this model has none whose two '
            "factors are both trained. Add the adapters first, or leave algorithm out."
        )
    return {weight.name for pair in usable for weight in pair}


def check_pairs(groups: Sequence[Group]) -> None:
    """Raises for a factor without its partner."""
    paired = [group for group in groups if algorithm_of(group) is PoloraAlgorithm]
    lora_pairs.check_paired(
        {name: param.shape for param, name, _ in list_params(paired) if param.requires_grad}
    )


def warn_of_shared_lr(new: Sequence[Group], groups: Sequence[Group]) -> None:
    """Warns if parameters that join the optimizer's `groups` get PoLoRA's lr under another algorithm."""
    if not (rates := {peak_lr(group) for group in groups if algorithm_of(group) is PoloraAlgorithm}):
        return
    others = [group for group in new if algorithm_of(group) is not PoloraAlgorithm and group["params"]]
    if shared := [
        group for group in others if peak_lr(group) in rates and peak_lr(group) > _LARGEST_USUAL_LR
    ]:
        warn(
            f"{first_of([name for _, name, _ in list_params(shared)])} is in none of PoLoRA's pairs, so it "
            f"gets {algorithm_of(shared[0]).NAME} with the pairs' lr={peak_lr(shared[0]):g}, at which it may "
            'diverge. Give it its own lr, for example with the rule {"pattern": its name, "lr": 1e-3}. If '
            'you add an adapter later, add it as a group of named parameters with algorithm="polora".'
        )
