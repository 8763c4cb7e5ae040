"""Finds LoRA pairs by their names and shapes. Groups keep the names, so a checkpoint needs no more."""

import math
import re
from collections.abc import Mapping, Sequence

_SECOND_OF = {
    "lora_A": "lora_B",  # peft and loralib
    "lora_embedding_A": "lora_embedding_B",
    "lora_a": "lora_b",  # torchtune
    "lora_down": "lora_up",  # kohya's scripts
    "lora.down": "lora.up",  # diffusers
}
_FIRST = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, _SECOND_OF))})(?![^.])")
NAMES = "lora_A and lora_B, lora_a and lora_b, or lora_down and lora_up"


def find_pairs(shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Returns the name of each A's B. A is (r, *in), and B is (out, r), or a convolution with one tap."""
    pairs = {}
    for name, shape in shapes.items():
        second = _FIRST.sub(lambda found: _SECOND_OF[found[0]], name)
        other = shapes.get(second, ())
        has_third = _FIRST.sub("lora_E", name) in shapes  # as has AdaLoRA, and any name without a match
        if has_third or min(len(shape), len(other)) < 2 or 0 in (*shape, *other):
            continue
        # A parametrization may keep an embedding's or a transposed layer's factors as (in, r) and (r, out).
        is_swapped = "parametrizations." in name and shape[0] > max(math.prod(shape[1:]), other[0])
        if shape[0] == other[1] == math.prod(other[1:]) and not is_swapped:
            pairs[name] = second
    return pairs


def check_paired(shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Returns the pairs among all the parameters that have PoLoRA, or raises if one of them is alone."""
    pairs = find_pairs(shapes)
    paired = {*pairs, *pairs.values()}
    if alone := [name for name in shapes if name not in paired]:
        raise ValueError(
            f'{alone[0]}: algorithm="polora" updates the two factors of a LoRA pair together, but this '
            f"parameter has no partner that is trained with it. Pairs are found by their names ({NAMES}), so "
            "pass the model to the optimizer. To train only one factor, give that factor another algorithm."
        )
    return pairs
