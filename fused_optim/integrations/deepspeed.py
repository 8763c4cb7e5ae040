"""DeepSpeed's ZeRO hands the optimizer flat partitions, on which only AdamW without clipping is right."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fused_optim_kernels.introspection import is_called_from

from ..common import parse
from ..tensors.frameworks import FRAMEWORKS, Framework


def is_enabled(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type.name == "DEEPSPEED")


def check_options(accelerator: Any, optimizer_type: str, options: Mapping[str, Any]) -> None:
    """Raises if Accelerate's DeepSpeed config would replace our optimizer, or cannot serve these options."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if optimizer_type == "muon":
        raise ValueError("Muon needs whole matrices, but DeepSpeed flattens them. Use AdamW, or FSDP2.")
    if not parse.is_none(options.get("max_grad_norm")):
        raise ValueError(
            "max_grad_norm cannot see DeepSpeed's whole gradients. Set gradient_clipping in the DeepSpeed "
            "config instead."
        )
    if "optimizer" in config:
        raise ValueError(
            'The "optimizer" section of the DeepSpeed config would replace fused_optim\'s optimizer. Remove '
            "that section."
        )
    zero = config.get("zero_optimization", {})
    decays_vectors = parse.optional(parse.flag)("decay_vectors", options.get("decay_vectors"))
    if zero.get("stage") == 3 and decays_vectors is False:
        raise ValueError(
            "decay_vectors=False needs to distinguish matrices from vectors, but ZeRO-3 hides their shapes. "
            "Leave the option out. A Trainer exempts norms and biases by their names, and so does "
            "no_decay_params."
        )
    offload = zero.get("offload_optimizer") or {}
    if offload.get("device", "none") != "none" and config.get("zero_force_ds_cpu_optimizer", True):
        raise ValueError(
            "With offload_optimizer, Accelerate would replace our optimizer by DeepSpeed's own. Set "
            '"zero_force_ds_cpu_optimizer": false in the DeepSpeed config.'
        )


class _DeepSpeed(Framework):
    """This recognises those partitions. Under stages 1 and 2, only the caller shows what they are."""

    def why_flattened(self, param: Tensor) -> str | None:
        if hasattr(param, "ds_id") or is_called_from(
            "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"
        ):
            return "DeepSpeed's ZeRO has flattened it. Use ZeRO stage 0 in float32 or autocast, or FSDP2"
        return None


FRAMEWORKS.append(_DeepSpeed())
