"""This is one step inside a backward pass, of one optimizer or of several."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.introspection import warn
from fused_optim_kernels.text import make_printable

from ..common import torch_private
from ..common.param_groups import params_of
from ..distributed.planner import ShardedPlanner
from ..engine.runtime import Runtime, find_ranks, shared_skips
from ..engine.step import watch
from ..planning import cuda_graphs
from ..planning.hyperparameters import Hyperparameters
from ..tensors import dtensor
from . import gradient_memory, refusals, scaled_losses
from .buckets import Buckets, key_of
from .stepped import Readers

_in_blocks: set[int] = set()  # the ids of the parameters of all open blocks


@contextmanager
def stepping_on_arrival(
    runtimes: Sequence[Runtime], count: int, step_hooks: Sequence[AbstractContextManager[None]]
) -> Iterator[None]:
    """Steps each optimizer in about `count` buckets, as the block's backward pass gives the gradients."""
    with _printable_errors(), ExitStack() as outer:
        with refusals.ClippingInPreHooks(runtimes) if torch.is_grad_enabled() else nullcontext():
            for hooks in step_hooks:
                outer.enter_context(hooks)
        all_buckets, readers = _prepare_all(runtimes, count)
        skips = shared_skips(runtimes)
        with ExitStack() as stack:
            for runtime in runtimes:
                stack.callback(setattr, runtime, "is_in_backward_step", False)
                runtime.is_in_backward_step = True
            with _hooked(all_buckets, readers):
                yield
        skips.end_step([runtime.last for runtime in runtimes if runtime.last], is_scaled=False)
        skips.look()
        watch(runtimes, is_scaled=False)
        readers.check_none_was_read()
        for buckets in all_buckets:
            buckets.warn_of_held()


@contextmanager
def _printable_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        make_printable(error)
        raise


@torch_private.never_compiled
def _prepare_all(runtimes: Sequence[Runtime], count: int) -> tuple[list[Buckets], Readers]:
    if cuda_graphs.capturing_device():
        raise cuda_graphs.refuse_capture(
            "step_in_backward() takes the step inside the backward pass. Use step()."
        )
    with torch.inference_mode(False), torch.no_grad():
        for runtime in runtimes:
            runtime.begin_step()
        find_ranks(runtimes, any(runtime.run.settings["track_norms"] for runtime in runtimes))
        readers = Readers([param for runtime in runtimes for param in params_of(runtime.run.groups)])
        return [_prepare(runtime, count, readers) for runtime in runtimes], readers


def _prepare(runtime: Runtime, count: int, readers: Readers) -> Buckets:
    """Checks all that can be checked before a gradient comes. On several ranks it is a collective."""
    groups, stage, changes = runtime.run.groups, runtime.stage, set[bool]()
    buckets: Buckets | None = runtime.buckets

    @cache
    def read() -> Hyperparameters:
        refusals.check_options(runtime)
        if _in_blocks:
            refusals.check_in_no_other_block(runtime, _in_blocks)
        return runtime.reader.read(groups)

    if isinstance(runtime.planner, ShardedPlanner):
        runtime.planner.meet_for_backward(groups, read)
    hyper = read()
    with stage.failing_together(changes) if stage else nullcontext():
        is_current = buckets and buckets.key == key_of(runtime, hyper, count) and buckets.fit_their_tensors()
        if not is_current or runtime.run.store.rng_counter is None:
            changes.add(True)
    runtime.planner.plan = None  # an ordinary step's, with a workspace of its own
    if buckets is None or changes:
        with stage.failing_together() if stage else nullcontext():
            refusals.check_gradients_are_final(runtime)
        buckets = runtime.buckets = Buckets(weakref.proxy(runtime), groups, hyper, count)  # without a cycle
    buckets.begin(hyper, readers)
    return buckets


class _Turns:
    """Buckets share a workspace, so they take turns, on autograd's threads and on a GPU's streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: dict[torch.device, set[Any]] = {}

    @contextmanager
    def taking(self, grad: Tensor | None = None) -> Iterator[None]:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if grad is not None and (device := dtensor.local(grad).device).type == "cuda":
                self._streams.setdefault(device, set()).add(torch.cuda.current_stream(device))
            # FSDP2 hands over gradients on a stream of its own, so there is usually one.
            currents = ((torch.cuda.current_stream(d), seen) for d, seen in self._streams.items())
            pairs = [(own, other) for own, seen in currents for other in seen - {own}]
            for own, other in pairs:
                own.wait_stream(other)
            yield
            for own, other in pairs:
                other.wait_stream(own)


@contextmanager
def _hooked(all_buckets: Sequence[Buckets], readers: Readers) -> Iterator[None]:
    turns, failures = _Turns(), list[BaseException]()
    params = [param for buckets in all_buckets for param in buckets.params]
    buffers = gradient_memory.AllReduceBuffers(readers.fsdp_groups)
    ids, thread = set(map(id, params)), threading.get_ident()

    @torch_private.never_compiled
    def arrive(buckets: Buckets, position: int, param: Tensor) -> None:
        try:
            if scaled_losses.is_running(thread):
                _drop_gradients(params)  # which are too large for any step
                raise ValueError(refusals.LOSS_SCALING)
            if param.grad is not None:
                with turns.taking(param.grad):
                    gradient_memory.wait_until_on_host(param.grad)
                    buffers.release_before(param)
                    buckets.arrive(position)
        except BaseException as error:
            failures.append(error)
            raise

    try:
        with ExitStack() as stack:
            stack.callback(_in_blocks.difference_update, ids)
            _in_blocks.update(ids)
            stack.callback(readers.release_all)
            stack.enter_context(scaled_losses.watching())
            for buckets in all_buckets:
                for position in buckets.names:
                    hook = partial(arrive, buckets, position)
                    stack.enter_context(buckets.params[position].register_post_accumulate_grad_hook(hook))
            yield
        if failures:  # which the block has caught
            raise failures.pop()
        with turns.taking():
            for buckets in all_buckets:
                buckets.finish()
    except BaseException as error:
        failures.clear()
        make_printable(error)
        for buckets in all_buckets:
            buckets.key = None  # they are half full
            buckets.set_rng_counter(is_taken=bool(buckets.stepped))
        if not (count := sum(len(buckets.stepped) for buckets in all_buckets)):
            raise
        _drop_gradients(params)  # a loop with this block has no zero_grad() of its own
        report = _partial_step(count, params)
        if isinstance(error, Exception):
            raise RuntimeError(f"{report} The cause was {type(error).__name__}: {error}") from error
        warn(report)
        raise
    if not any(buckets.stepped for buckets in all_buckets) and any(buckets.names for buckets in all_buckets):
        warn(
            "No parameter had a gradient by the end of step_in_backward(). Call backward() inside the block."
        )


def _drop_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = None


def _partial_step(count: int, params: Sequence[Tensor]) -> str:
    if count == len(params):
        return f"step_in_backward() raised after all {count} parameters had been updated."
    is_sharded = any(map(dtensor.is_dtensor, params))
    advice = " Under FSDP2, first call the model's reset_iter_state()." if is_sharded else ""
    return (
        f"The step was partial: {count} of {len(params)} parameters have been updated, and the others have "
        "not. Their gradients were dropped. Load a checkpoint, or continue from the partly updated "
        f"weights.{advice}"
    )
