"""Finds the LoRA pairs that `algorithm="polora"` is for, and checks the groups that have it."""

from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import PoloraAlgorithm, lora_pairs
from ..algorithms.selection import algorithm_of
from ..common.param_groups import Group, first_of, list_params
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
    """Raises for a factor without its partner, and warns if other parameters have an lr of PoLoRA's size."""
    is_paired = [algorithm_of(group) is PoloraAlgorithm for group in groups]
    if not any(is_paired):
        return
    listed = [(param, name, index) for param, name, index in list_params(groups) if param.requires_grad]
    lora_pairs.check_paired({name: param.shape for param, name, index in listed if is_paired[index]})
    rates = [float(group["lr"]) for group in groups]
    shared = {rate for rate, paired in zip(rates, is_paired) if paired and rate > _LARGEST_USUAL_LR}
    if others := [
        (name, index) for _, name, index in listed if not is_paired[index] and rates[index] in shared
    ]:
        names, index = [name for name, _ in others], others[0][1]
        warn(
            f"{first_of(names)} is no LoRA factor, and gets {algorithm_of(groups[index]).NAME} with PoLoRA's "
            f'lr={rates[index]:g}, at which it may diverge. Give it a rule, such as {{"pattern": its name, '
            '"lr": 1e-3}.'
        )
