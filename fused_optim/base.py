"""This has the methods that `AdamW`, `Muon` and `MultiOptimizer` share. Each works on a list of runtimes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar, cast, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .backward.session import stepping_on_arrival
from .common import torch_private, validate
from .engine import reports
from .engine.norms import Norms
from .engine.policy import LossScale
from .engine.runtime import Runtime
from .engine.step import step
from .types import Model
from .weights import averaging, qk_clip, scaling

T = TypeVar("T")


class Setting(Generic[T]):
    """This shows a setting as an attribute. A new value is checked in the step, where ranks fail together."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: "BaseOptimizer | None", owner: type) -> T:
        value: Any = self if optimizer is None else optimizer._get_setting(self._name)
        return cast(T, value)

    def __set__(self, optimizer: "BaseOptimizer", value: T) -> None:
        optimizer._set_setting(self._name, value)


class BaseOptimizer(Optimizer, torch_private.TakesGradScale):
    """This is the base of our optimizers, alone or as the children of a `MultiOptimizer`."""

    _runtimes: Sequence[Runtime]

    max_grad_norm = Setting[float | None]()
    skip_nonfinite = Setting[bool | None]()
    skip_above = Setting[float | None]()
    skip_above_median = Setting[float | None]()
    track_norms = Setting[bool]()
    fused_grad_scaler = Setting[bool]()

    def _get_setting(self, name: str) -> Any:
        raise NotImplementedError

    def _set_setting(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def _all_runtimes(self, feature: str) -> Sequence[Runtime]:
        """Returns the runtimes for a feature that needs all the parameters to be ours."""
        return self._runtimes

    def _report_names(self) -> reports.Names:
        return [None] * len(self._runtimes)

    def _refuse_inside_block(self, action: str) -> None:
        for runtime in self._runtimes:
            runtime.refuse_inside_block(action)

    # Stepping

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], T]) -> T: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(LossScale.left_on(self))
        return loss

    def _step(self, loss_scale: LossScale | None) -> None:
        step(self._runtimes, loss_scale)

    @contextmanager
    def step_in_backward(self, buckets: int = 32) -> Iterator[None]:
        """Opens a block around `loss.backward()` that takes the place of `step()` and `zero_grad()`.

        Parameters are stepped as their gradients become final, and those are freed. The result is that of
        `step()`. With accumulation, wrap the last microbatch. Clipping, skipping whole steps, loss scaling
        and DDP raise. On several ranks it is a collective. docs/memory.md has the rest.

        Args:
            buckets: About how many parts the parameters are stepped in. More of them take less memory.
        """
        count = validate.integer("buckets", buckets, least=1)
        runtimes = self._all_runtimes("step_in_backward()")
        own_hooks = torch_private.stepping(self, is_outermost=True)
        with stepping_on_arrival(runtimes, count, [own_hooks, self._as_childrens_step()]):
            yield

    def _as_childrens_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    # Reading the last step

    @property
    def grad_norm(self) -> Tensor | None:
        """This is the norm of all the last step's gradients, before clipping: a 0-d tensor on the device.

        It is `None` unless that step measured it: for clipping, for a threshold, for `skip_nonfinite=True` or
        for a `DynamicLossScaler`.
        """
        return self._runtimes[0].run.norm_value() if self._runtimes else None

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        for runtime in self._runtimes:
            runtime.graphs.refuse("a new grad_norm")
            runtime.run.grad_norm = value

    @property
    def skipped_steps(self) -> int:
        """This counts the steps that were skipped, wholly or in part, for a spike or a non-finite gradient.

        Reading it waits for the device. A step that measures no norm counts only on the ranks that met it.
        """
        return max((runtime.run.skips.total() for runtime in self._runtimes), default=0)

    @property
    def scope_norms(self) -> dict[str, Tensor]:
        """This has the last step's gradient norm in each clipping scope, as 0-d tensors on the device.

        The groups without a scope are under `""`. It is empty if no group has one, and is no collective.
        """
        record = self._all_runtimes("scope_norms")[0].last
        if not (record and (norm := record.norm) and norm.by_scope is not None):
            return {}
        return dict(zip(["", *norm.scopes], norm.by_scope.sqrt().to(norm.dtype)))

    @torch_private.never_compiled
    def norms(self) -> Norms:
        """Returns each trainable parameter's gradient, update and weight norms in the last step, by name.

        That step needs `track_norms`. The norms are of whole tensors, under any sharding. It waits for the
        device, and on several ranks it is a collective, with the same result on all.
        """
        return reports.norms(self._all_runtimes("norms()"), self._report_names())

    @torch_private.never_compiled
    def nonfinite_gradients(self) -> list[str]:
        """Returns the names of the parameters whose gradients held a NaN or an infinity in the last step.

        With `skip_nonfinite=False`, that step must have clipped or tracked norms. It waits for the device,
        and on several ranks it is a collective, with the same result on all.
        """
        return reports.nonfinite_gradients(self._all_runtimes("nonfinite_gradients()"), self._report_names())

    # Between steps

    @torch_private.never_compiled
    def offload(self) -> None:
        """Moves the state, masters and averages to pinned host memory, and frees the scratch memory.

        Saving and loading leave them there. A step brings them back first, as `reload` does. If either call
        fails, nothing has moved, except for a `MultiOptimizer`'s earlier children. Both wait for the device,
        and neither is a collective.
        """
        for runtime in self._all_runtimes("offload()"):
            runtime.offload()

    @torch_private.never_compiled
    def reload(self) -> None:
        """Moves back what `offload` has moved, if anything."""
        for runtime in self._runtimes:
            runtime.run.store.reload()

    @contextmanager
    def averaged(self, model: Model | None = None, *, keep_statistics: bool = False) -> Iterator[None]:
        """Opens a block in which the model has the moving averages of the groups with an `ema_decay`.

        The weights, masters and running statistics are as before afterwards, on an exception too. Meanwhile
        it holds a copy of those weights, and a step is an error. Under ZeRO-1, entering it is a collective.

        BatchNorm's statistics do not fit the averages, so the block raises unless you compute them anew in
        it, with `torch.optim.swa_utils.update_bn`.

        Args:
            model: It is needed for running statistics, if the optimizer was not built from the model.
            keep_statistics: It accepts the statistics as they are, for layers that train in eval mode.
        """
        self._refuse_inside_block("averaged()")
        with averaging.averaged(self._runtimes, model, validate.flag("keep_statistics", keep_statistics)):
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
        target = scaling.Targets(self._runtimes).find(param, "This tensor")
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
        """Scales down Q and K, after a step, in each head whose largest logit was above `threshold`.

        It takes MHA, GQA and MLA, and never waits for the device. On several ranks it is a collective.

        Args:
            max_logits: For each attention module, each query head's largest scaled logit on this rank.
            alpha: Q's share of the factor, as an exponent. K has the rest.
            interleaved: For a fused QKV: whether each K head's queries, key and value stand together. It is
                known for torch's and GPT-2's layers, and for those of the supported frameworks.
            process_group: The ranks over which the maxima are taken. By default they are the optimizer's, or
                for a framework's plain shards, those that hold the same heads.
        """
        self._refuse_inside_block("qk_clip_")
        targets = scaling.Targets(self._runtimes)
        qk_clip.qk_clip(targets, max_logits, threshold, alpha, interleaved, process_group)
