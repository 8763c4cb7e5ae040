"""The public `AdamW`. algorithms/adamw.py has its options, state and pass."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .algorithms.adamw import AdamWAlgorithm
from .common.option import group_defaults
from .common.validate import Scalar
from .distributed.parallelism import Replicas
from .optimizer import FusedOptimizer


class AdamW(FusedOptimizer):
    """A replacement for `torch.optim.AdamW`, with the same arguments, state and checkpoints.

    ```text
    m ← β₁m + (1 − β₁)g
    v ← β₂v + (1 − β₂)g²
    p ← (1 − lr·weight_decay)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + eps)
    ```

    `lr`, `betas`, `eps` and `weight_decay` can be one-element tensors. One on a GPU is read there, so its
    value is not checked. Complex parameters are pairs of reals.

    The arguments after `max_grad_norm` cover the whole optimizer, so a group cannot have them. Those from
    `max_grad_norm` to `track_norms`, `fused_grad_scaler` and `backend` are also attributes, which can be set
    between steps. A checkpoint keeps those from `max_grad_norm` to `fused_grad_scaler`, and a load restores
    each that was left at `None`.

    A parameter that has `_no_weight_decay = True` is not decayed.

    Args:
        foreach: Changes nothing, and nor does `fused`.
        capturable: Permits capture in a CUDA graph.
        differentiable: Is refused, since the kernels run outside autograd.
        cautious_weight_decay: Decays an element only where the update does not move it away from zero
            (arXiv 2510.12402). A group can have its own.
        hyperball: Keeps each matrix's norm at its first value, and makes `lr` the size of a step relative to
            that norm. Such a group takes matrices alone, and has no weight decay.
        ema_decay: Keeps a float32 moving average of each weight, for `averaged`. A group can have its own.
        max_grad_norm: Clips the 2-norm of all gradients together to this, inside the step and without
            rewriting them. `inf` only measures. The norm is left in `grad_norm`. A group with a
            `max_grad_norm` of its own is clipped by its own norm, or by that of all groups with the same
            `clip_scope`, which is a name.
        skip_nonfinite: By default, no Inf or NaN gradient reaches a weight or a moment. A step that measures
            the norm, as clipping does, is then skipped. Any other step leaves those elements as they are.
            Both count in `skipped_steps`. `True` measures the norm in every step, and `False` lets such
            gradients through, as torch does.
        skip_above: Skips a step whose `grad_norm` is above this, or is not finite.
        skip_above_median: As `skip_above`, for this many times the median of the last 32 norms. It finds no
            spike in the first 17 steps.
        track_norms: Has the step sum what `norms()` reports.
        master_weights: How 16-bit parameters keep their small updates. The default is `"stochastic"`
            rounding, which takes no memory. `"float32"` keeps a copy, and `"remainder"` keeps an int16 that
            makes bfloat16 the same float32. `"nearest"` rounds as torch does, and loses those updates.
        state_dtype: The moments': `torch.float32`, `torch.bfloat16`, or `torch.int8` for block-scaled 8 bits.
            By default it is the parameter's, but float32 for float16 or beside a master.
        fused_grad_scaler: Has `torch.amp.GradScaler` leave unscaling and skipping to the step, so that the
            host never waits.
        backend: `"triton"`, `"cpu"` or `"eager"`. By default each device gets its fastest. One that is named
            never falls back.
        process_group: The ranks of this pipeline stage, on all of which a plain tensor is taken to be the
            same. By default they are those of the DTensors' meshes, and without DTensors, this rank alone.
        pipeline_group: One rank of each stage, over which the norm is summed. By default it is the `pp`
            dimension of the mesh that the DTensors' meshes were sliced from.
        replicas: The exceptions. It maps parameters, or patterns of their names, to the number of ranks
            in the whole job that hold the same values: 1 for a rank's own experts.
        use_distributed_optimizer: Shards the state of plain tensors over `process_group` (ZeRO-1).
        tensor_parallel_group: The ranks that hold the shards of each plain tensor that Megatron or nanotron
            has marked as one. Beside it, `process_group` may be just the data-parallel ranks. With it or
            either of the next two, all ranks must build the optimizer together.
        expert_parallel_group: The ranks that hold other experts where Megatron has set `allreduce=False`.
        expert_tensor_parallel_group: `tensor_parallel_group` for those experts, if theirs is another.
    """

    _ALGORITHMS = (AdamWAlgorithm,)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        hyperball: bool = False,
        ema_decay: Scalar | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        skip_above: float | None = None,
        skip_above_median: float | None = None,
        track_norms: bool | None = None,
        master_weights: str | None = None,
        state_dtype: torch.dtype | str | None = None,
        fused_grad_scaler: bool | None = None,
        backend: str | None = None,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
        tensor_parallel_group: Any = None,
        expert_parallel_group: Any = None,
        expert_tensor_parallel_group: Any = None,
    ):
        arguments = dict(locals())
        defaults = {"lr": lr, "foreach": foreach, "capturable": capturable, "fused": fused}
        super().__init__(params, defaults | group_defaults(AdamWAlgorithm.OPTIONS, arguments), arguments)
