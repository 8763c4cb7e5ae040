"""Edits of the weights between steps, which must know their masters and their shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..common import parse, torch_private, validate
from . import averaging, qk_clip, scaling
from .holder import Holder

__all__ = ["Holder", "WeightEdits"]


class WeightEdits:
    """The methods for that, which our optimizers and `MultiOptimizer` share."""

    def _holders(self) -> list[Holder]:
        raise NotImplementedError

    def _refuse_inside_block(self, action: str) -> None:
        for holder in self._holders():
            if holder.averaged:
                raise RuntimeError(
                    f"{holder.averaged} holds its average, and not its weight. {action} must wait for the "
                    "end of the averaged() block."
                )
            if holder.is_stepping:
                raise RuntimeError(
                    f"{action} must wait for the end of the step_in_backward() block, which is the step."
                )

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A block in which the model has the moving averages of the groups with an `ema_decay`.

        The weights and masters are as before afterwards, on an exception too. Meanwhile it holds a copy
        of those weights, and a step is an error. Under ZeRO-1, entering it is a collective.
        """
        self._refuse_inside_block("averaged()")
        with averaging.averaged(self._holders()):
            yield

    @torch_private.never_compiled
    def scale_weight_(self, param: Tensor, factor: float | Tensor) -> None:
        """Multiplies a weight and its master, and leaves its moments and its average alone.

        Every rank that holds a part of it must call this with the same factor.

        Args:
            factor: A number; a vector with a value for each index of `param.shape[0]`; or a tensor with as
                many dimensions as `param`, that broadcasts to it. For a DTensor, it is the whole tensor's.
        """
        self._refuse_inside_block("scale_weight_")
        target = scaling.Targets(self._holders()).find(param, "This tensor")
        scaling.scale(target, scaling.read_factor(target, factor))

    @torch_private.never_compiled
    def qk_clip_(
        self,
        max_logits: Mapping[nn.Module, Tensor],
        threshold: float = 100.0,
        *,
        alpha: float = 0.5,
        interleaved: bool | None = None,
        process_group: Any = None,
    ) -> None:
        """After a step, scales down Q and K in each head whose largest logit was above `threshold`.

        It takes MHA, GQA and MLA, and never waits for the device. On several ranks it is a collective.

        Args:
            max_logits: For each attention module, each query head's largest scaled logit on this rank.
            alpha: Q's share of the factor, as an exponent. K has the rest.
            interleaved: For a fused QKV: whether each K head's queries, key and value stand together. It is
                known for torch's, GPT-2's, Megatron's and nanotron's layers.
            process_group: The ranks over which the maxima are taken. By default they are the optimizer's, or
                for Megatron's and nanotron's shards, those that hold the same heads.
        """
        self._refuse_inside_block("qk_clip_")
        if not isinstance(max_logits, Mapping):
            raise ValueError(
                f"max_logits must map attention modules to vectors, but is a {type(max_logits).__name__}."
            )
        if (alpha := parse.real("alpha", alpha)) > 1:
            raise ValueError(f"alpha must be at most 1, but is {alpha}.")
        interleaved = validate.optional(validate.flag)("interleaved", interleaved)
        targets = scaling.Targets(self._holders())
        qk_clip.qk_clip(
            targets, max_logits, parse.positive("threshold", threshold), alpha, interleaved, process_group
        )
