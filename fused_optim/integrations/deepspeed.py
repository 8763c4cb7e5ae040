"""DeepSpeed's ZeRO hands the optimizer flat partitions, on which only AdamW without clipping is right."""

from torch import Tensor

from fused_optim_kernels.introspection import is_called_from

from ..tensors.frameworks import FRAMEWORKS, Framework


class _DeepSpeed(Framework):
    """This recognises those partitions. Under stages 1 and 2, only the caller shows what they are."""

    def why_flattened(self, param: Tensor) -> str | None:
        if hasattr(param, "ds_id") or is_called_from(
            "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"
        ):
            return "DeepSpeed's ZeRO has flattened it. Use ZeRO stage 0 in float32 or autocast, or FSDP2"
        return None


FRAMEWORKS.append(_DeepSpeed())
