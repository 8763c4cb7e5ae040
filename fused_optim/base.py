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
        """Returns a context manager that updates the parameters during `loss.backward()`, to save memory.

        The block replaces `step()` and `zero_grad()`, and gives the same result. Each parameter is updated
        once its gradient is final, and that gradient is then freed. With gradient accumulation, wrap only the
        last microbatch. On several ranks, all ranks must enter the block together.

        Clipping, skipping whole steps, loss scaling and DDP are not supported, and raise an error. See
        docs/memory.md for details.

        Args:
            buckets: The approximate number of batches in which the parameters are updated. More buckets use
                less memory.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model)
            >>> loss = model(torch.ones(8)).sum()
            >>> with optimizer.step_in_backward():
            ...     loss.backward()
            >>> model.weight.grad is None
            True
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
        """This is the last step's total gradient norm before clipping, as a 0-d tensor on the device.

        It is `None` unless that step measured the norm. A step does so for clipping, for `skip_above` or
        `skip_above_median`, for `skip_nonfinite=True`, and under a `DynamicLossScaler`.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model, max_grad_norm=1.0)
            >>> model(torch.ones(8)).sum().backward()
            >>> optimizer.step()
            >>> optimizer.grad_norm.item()  # 36 gradient elements, each equal to 1
            6.0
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

        Reading it waits for the device. If a step does not measure the gradient norm, it is counted only on
        the ranks that had the non-finite gradient.
        """
        return max((runtime.run.skips.total() for runtime in self._runtimes), default=0)

    @property
    def scope_norms(self) -> dict[str, Tensor]:
        """This maps each clipping scope to its gradient norm in the last step, as a 0-d tensor on the device.

        The groups without a scope are under the key `""`. The mapping is empty if no group has a scope.
        Reading it needs no communication between ranks.
        """
        record = self._all_runtimes("scope_norms")[0].last
        if not (record and (norm := record.norm) and norm.by_scope is not None):
            return {}
        return dict(zip(["", *norm.scopes], norm.by_scope.sqrt().to(norm.dtype)))

    @torch_private.never_compiled
    def norms(self) -> Norms:
        """Returns each trainable parameter's gradient, update and weight norms in the last step, by name.

        That step must have run with `track_norms=True`. The norms are those of whole tensors, under any
        sharding. The call waits for the device. On several ranks, all ranks must call it together, and all
        get the same result.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model, track_norms=True)
            >>> model(torch.ones(8)).sum().backward()
            >>> optimizer.step()
            >>> optimizer.norms()["bias"].gradient
            2.0
        """
        return reports.norms(self._all_runtimes("norms()"), self._report_names())

    @torch_private.never_compiled
    def nonfinite_gradients(self) -> list[str]:
        """Returns the names of the parameters whose gradients held a NaN or an infinity in the last step.

        With `skip_nonfinite=False`, that step must have clipped or tracked norms. The call waits for the
        device. On several ranks, all ranks must call it together, and all get the same result.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model, max_grad_norm=1.0)
            >>> model(torch.ones(8)).sum().backward()
            >>> model.bias.grad[0] = torch.nan
            >>> optimizer.step()  # skipped, with a warning
            >>> optimizer.nonfinite_gradients()
            ['bias']
        """
        return reports.nonfinite_gradients(self._all_runtimes("nonfinite_gradients()"), self._report_names())

    # Between steps

    @torch_private.never_compiled
    def offload(self) -> None:
        """Moves the optimizer's state to pinned host memory, and frees its scratch memory.

        The state includes master weights and moving averages. Saving and loading leave it on the host.
        `reload()` moves it back, and so does the next step. If `offload()` or `reload()` fails, nothing has
        moved, except the state of a `MultiOptimizer`'s earlier children. Both methods wait for the device,
        and neither communicates between ranks.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model)
            >>> model(torch.ones(8)).sum().backward()
            >>> optimizer.step()
            >>> optimizer.offload()  # on a GPU, the state's memory is now free for other work
            >>> optimizer.reload()
        """
        for runtime in self._all_runtimes("offload()"):
            runtime.offload()

    @torch_private.never_compiled
    def reload(self) -> None:
        """Moves the state back to the device after `offload()`. Otherwise it does nothing."""
        for runtime in self._runtimes:
            runtime.run.store.reload()

    @contextmanager
    def averaged(self, model: Model | None = None, *, keep_statistics: bool = False) -> Iterator[None]:
        """Returns a context manager inside which the model's weights are their moving averages.

        It applies to the groups that have an `ema_decay`. When the block ends, even by an exception, the
        weights, master weights and running statistics are restored. Inside the block the optimizer holds a
        copy of the training weights, and `step()` raises an error. Under ZeRO-1, all ranks must enter the
        block together.

        BatchNorm's running statistics do not match the averaged weights. The block therefore raises an error
        unless you recompute them inside it, with `torch.optim.swa_utils.update_bn`.

        Args:
            model: The model. Pass it if it has running statistics and the optimizer was not built from it.
            keep_statistics: If true, the running statistics are used as they are. Use this for layers that
                stay in eval mode during training.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> optimizer = AdamW(model, ema_decay=0.999)
            >>> model(torch.ones(8)).sum().backward()
            >>> optimizer.step()
            >>> with optimizer.averaged(), torch.no_grad():
            ...     prediction = model(torch.ones(8))
        """
        self._refuse_inside_block("averaged()")
        with averaging.averaged(self._runtimes, model, validate.flag("keep_statistics", keep_statistics)):
            yield

    @torch_private.never_compiled
    def scale_weight_(self, param: Tensor, factor: float | Tensor) -> None:
        """Multiplies a weight and its master weight in place. Its moments and moving average are unchanged.

        Every rank that holds a part of the weight must call this method with the same factor.

        Args:
            param: The weight, which must be one of this optimizer's parameters.
            factor: A number, a vector with one value for each index of `param.shape[0]`, or a tensor that has
                as many dimensions as `param` and broadcasts to it. For a DTensor, give the factor for the
                whole tensor, not for this rank's shard.

        Examples:
            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> weight = nn.Parameter(torch.ones(2, 2))
            >>> optimizer = AdamW([weight])
            >>> optimizer.scale_weight_(weight, torch.tensor([1.0, 0.5]))  # one factor for each row
            >>> weight.tolist()
            [[1.0, 1.0], [0.5, 0.5]]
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
        """Scales down the Q and K weights of each attention head whose largest logit was above `threshold`.

        Call it after a step. It supports multi-head, grouped-query and multi-head latent attention, and never
        waits for the device. On several ranks, all ranks must call it together.

        Args:
            max_logits: A mapping from each attention module to a vector with each query head's largest scaled
                logit on this rank.
            threshold: The largest logit to allow. A head above it has its logits scaled by the factor
                `threshold / max_logit`.
            alpha: How that factor is shared. Q is multiplied by `factor**alpha`, and K by the rest.
            interleaved: The order of the rows in a fused QKV weight. Pass `True` if each K head's queries,
                key and value are adjacent, and `False` for all of Q, then K, then V. You can leave it out for
                torch's and GPT-2's layers, and for those of the supported frameworks.
            process_group: The ranks over which the maxima are taken. The default is the optimizer's ranks.
                For a framework's shards that are not DTensors, it is the ranks that hold the same heads.

        Examples:
            The second head's largest logit is 4 times the threshold, so its Q and K weights are halved.

            >>> import torch
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> attention = nn.MultiheadAttention(embed_dim=4, num_heads=2)
            >>> optimizer = AdamW(attention)
            >>> before = attention.in_proj_weight.detach().clone()
            >>> optimizer.qk_clip_({attention: torch.tensor([50.0, 400.0])}, threshold=100.0)
            >>> (attention.in_proj_weight.detach() / before)[:4, 0]  # the rows of Q
            tensor([1.0000, 1.0000, 0.5000, 0.5000])
        """
        self._refuse_inside_block("qk_clip_")
        targets = scaling.Targets(self._runtimes)
        qk_clip.qk_clip(targets, max_logits, threshold, alpha, interleaved, process_group)
