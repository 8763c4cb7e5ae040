"""This is one step, of one optimizer or of several that clip together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.introspection import is_dummy_step, warn
from fused_optim_kernels.table import sum_dtype
from fused_optim_kernels.text import make_printable

from ..common import torch_private
from ..planning import cuda_graphs
from ..planning.device_plan import BoundPlan, ClipDecision
from ..planning.hyperparameters import Hyperparameters
from ..tensors.frameworks import is_distributed
from . import flat_runs, new_layers
from .policy import WINDOW, GradNorm, LossScale, Policy, Scopes, detect_spike, scope_names
from .record import StepRecord
from .runtime import Runtime, find_ranks, shared_skips


class _Planned(NamedTuple):
    """This is one optimizer's part of the step, checked and ready to run."""

    runtime: Runtime
    hyper: Hyperparameters
    devices: list[BoundPlan]


@torch_private.never_compiled
def step(runtimes: Sequence[Runtime], loss_scale: LossScale | None) -> None:
    """Takes a step. No weight or moment changes before `_update`, and no phase waits for the device."""
    # `torch.distributed.checkpoint` steps an optimizer without state, only to make it. Reading makes ours.
    if not runtimes or (not runtimes[0].run.store.entries and is_dummy_step()):
        return
    with torch.inference_mode(False), torch.no_grad():
        try:
            policy, parts = _plan(runtimes, loss_scale)
        except Exception as error:
            make_printable(error)
            raise
        norm = _measure(parts, policy) if policy.needs_norm else None
        norm, decisions = _decide(parts, policy, norm)
        _update(parts, decisions)
        _record(parts, policy, norm)


def _plan(runtimes: Sequence[Runtime], loss_scale: LossScale | None) -> tuple[Policy, list[_Planned]]:
    """Reads the options, and binds each optimizer's plan to this step's tensors. It has all the checks."""
    failure = _begin(runtimes)
    policy = Policy.of([runtime.run.settings for runtime in runtimes], loss_scale)
    find_ranks(runtimes, policy.needs_norm or policy.tracks)

    first = _in_a_pipeline(runtimes)
    if first and first.pipeline and policy.needs_norm:
        # Stages that share a norm hear of each other's errors first, and of any new clipping scopes.
        if first.scopes_of_stages is None:
            first.pipeline.start_over()
        known = first.scopes_of_stages or set()
        with first.pipeline.failing_together(new := set[str]()):
            parts = _plan_each(runtimes, policy, failure)
            new |= {
                name for own in scope_names([part.hyper for part in parts]) for name in own.values()
            } - known
        first.scopes_of_stages = known | new
    else:
        parts = _plan_each(runtimes, policy, failure)
    policy = _with_scopes(policy, parts, _in_a_pipeline(runtimes))

    hooks = {key: hook for runtime in runtimes for key, hook in runtime.framework_hooks(policy).items()}
    for complete_gradients in hooks.values():
        complete_gradients()
    for runtime, hyper, _ in parts:
        skipping = hyper.skip_nonfinite, bool(hyper.skip_above), bool(hyper.skip_above_median)
        scopes = policy.scopes and policy.scopes.names
        runtime.graphs.begin_step((skipping, policy.measures, policy.needs_norm, policy.tracks, scopes))
    return policy, parts


def _begin(runtimes: Sequence[Runtime]) -> Exception | None:
    """Begins the step. Where there are other ranks, it returns an error, so that they can hear of it."""
    try:
        for runtime in runtimes:
            runtime.begin_step()
    except Exception as error:
        if not is_distributed() or any(runtime.is_in_backward_step for runtime in runtimes):
            raise
        return error
    return None


def _plan_each(runtimes: Sequence[Runtime], policy: Policy, failure: Exception | None) -> list[_Planned]:
    parts = [_idle_without_gradients(_Planned(one, *one.plan(policy, failure))) for one in runtimes]
    for runtime in runtimes:
        runtime.check_replicas()
    return parts


def _idle_without_gradients(part: _Planned) -> _Planned:
    """Launches nothing then, as a new plan would, so the RNG counter does not depend on the last plan."""
    is_idle = not part.runtime.stage and not any(any(device.present) for device in part.devices)
    return part._replace(devices=[]) if is_idle else part


def _in_a_pipeline(runtimes: Sequence[Runtime]) -> Runtime | None:
    return next((runtime for runtime in runtimes if runtime.pipeline), None)


def _with_scopes(policy: Policy, parts: Sequence[_Planned], first: Runtime | None) -> Policy:
    """Adds the clipping scopes, if there are any. `first` is the first optimizer that is in a pipeline."""
    of_stages = first.scopes_of_stages if first and policy.needs_norm else None
    if not (of_stages or any(part.hyper.scopes for part in parts)):
        return policy
    if first and not policy.needs_norm:  # a stage without such a group would not join in
        raise ValueError(
            "With pipeline parallelism, a group's max_grad_norm or clip_scope needs a max_grad_norm on every "
            "stage's optimizer. Pass max_grad_norm=math.inf to leave the other groups unclipped."
        )
    return policy._replace(measures=True, scopes=Scopes([part.hyper for part in parts], of_stages))


def _measure(parts: Sequence[_Planned], policy: Policy) -> GradNorm:
    """Sums the gradients' squares over the devices, the ranks of the stage, and the pipeline."""
    plans = [device.plan for part in parts for device in part.devices]
    home = plans[0].device if plans else torch.device("cpu")
    size = [len(policy.scopes.names) + 1] if policy.scopes else []  # a sum for each scope, or a scalar
    total = _sum(_sums_of_stages(parts, policy, size, home), size, home)
    if (first := _in_a_pipeline([part.runtime for part in parts])) and first.pipeline:
        total = first.pipeline.sum(total)
    if policy.loss_scale and policy.loss_scale.grad_scale is not None:
        total = total / policy.loss_scale.grad_scale.to(total).square()
    dtype = torch.float64 if any(plan.is_double for plan in plans) else torch.float32
    if policy.scopes:
        return GradNorm(total.sum(), dtype, by_scope=total, scopes=policy.scopes.names)
    return GradNorm(total, dtype if policy.measures else None)


def _sums_of_stages(
    parts: Sequence[_Planned], policy: Policy, size: list[int], home: torch.device
) -> list[Tensor]:
    """Returns a total for each distinct process group, so that optimizers which share one all-reduce once."""
    stages = {part.runtime.stage and part.runtime.stage.group: part.runtime.stage for part in parts}
    sums: dict[object, list[Tensor]] = {key: [] for key in stages}
    for number, (runtime, _, devices) in enumerate(parts):
        own = _local_sums(devices, policy, number, size)
        sums[runtime.stage and runtime.stage.group] += [one.to(home, sum_dtype(home)) for one in own]
    local = [(stage, _sum(sums[key], size, home)) for key, stage in stages.items()]
    totals = [stage.sum(own) if stage else own for stage, own in local]
    return [total.to(totals[0].device) for total in totals]


def _local_sums(devices: Sequence[BoundPlan], policy: Policy, number: int, size: list[int]) -> list[Tensor]:
    sums: list[Tensor] = []
    for device in devices:
        if policy.scopes:
            sums += device.measure_scopes(policy.scopes.of_groups[number], *size)
        elif policy.measures:
            sums += device.measure()
    if policy.loss_scale and policy.loss_scale.found_inf is not None:
        # One rank's overflow travels with the sums, so that all skip.
        sums.append(torch.where(policy.loss_scale.found_inf != 0, math.inf, 0.0).expand(size))
    return sums


def _sum(sums: Sequence[Tensor], size: Sequence[int], device: torch.device) -> Tensor:
    if not sums:
        return torch.zeros(size, dtype=sum_dtype(device), device=device)
    return sums[0].contiguous() if len(sums) == 1 else torch.stack(list(sums)).sum(0)


def _decide(
    parts: Sequence[_Planned], policy: Policy, norm: GradNorm | None
) -> tuple[GradNorm | None, list[ClipDecision]]:
    """Looks for a spike, and works out how each optimizer clips, unscales or skips."""
    hyper, runs, recent = parts[0].hyper, [part.runtime.run for part in parts], None
    if norm and hyper.skip_above_median:
        recent = next((run.recent_norms for run in runs if run.recent_norms is not None), None)
        total = norm.sum_squares
        recent = total.new_full([WINDOW], math.inf) if recent is None else recent.to(total)
    for run in runs:  # without the threshold they are dropped, or they would be stale when it came back
        run.recent_norms = recent
    if norm and (hyper.skip_above or hyper.skip_above_median):
        spiked = detect_spike(norm.sum_squares, hyper.skip_above, hyper.skip_above_median, recent)
        norm = norm._replace(spiked=spiked)
    if norm and policy.tracks and policy.loss_scale and policy.loss_scale.grad_scale is not None:
        norm = norm._replace(loss_scale=policy.loss_scale.grad_scale.clone())
    return norm, [policy.decision(number, part.hyper, norm) for number, part in enumerate(parts)]


def _update(parts: Sequence[_Planned], decisions: Sequence[ClipDecision]) -> None:
    """Launches the kernels, which change the weights and the moments, and count a skip."""
    skips = shared_skips([part.runtime for part in parts])
    launches = [  # all that can run out of memory comes first
        (device, hyper, decision, device.control(hyper, decision, *skips.on(device.plan.device)))
        for (_, hyper, devices), decision in zip(parts, decisions)
        for device in devices
    ]
    try:
        for device, hyper, decision, control in launches:
            device.apply(hyper, decision, control)
    except Exception as error:
        for part in parts:
            part.runtime.cut_short_by = type(error).__name__
        raise
    except KeyboardInterrupt:
        warn("The step was interrupted, and may have updated only some weights.")
        raise


def _record(parts: Sequence[_Planned], policy: Policy, norm: GradNorm | None) -> None:
    """Leaves what `grad_norm` and `norms()` read, and gives any warning of skipped steps that is due."""
    is_capturing, records = cuda_graphs.capturing_device() is not None, []
    for runtime, hyper, devices in parts:
        if is_capturing:
            runtime.graphs.freeze(runtime.run.groups)
        kept, last = norm, runtime.run.grad_norm
        if runtime.graphs.is_captured and isinstance(last, GradNorm) and norm:
            last.copy_(norm)  # a graph's replays and the steps between them must write to the same tensors
            kept = last
        sums = [device.sums(hyper.track_norms, policy.measures) for device in devices]
        infos, ranks = [one.infos for one in sums], (runtime.stage, runtime.pipeline)
        records.append(StepRecord(sums, infos, kept, hyper.guards, hyper.track_norms, *ranks))
        runtime.end_step(records[-1], is_scaled=policy.loss_scale is not None)
    skips = parts[0].runtime.run.skips
    skips.end_step(records, policy.loss_scale is not None)
    if not is_capturing:
        skips.look()
        watch([part.runtime for part in parts], is_scaled=policy.loss_scale is not None)


def watch(runtimes: Sequence[Runtime], *, is_scaled: bool) -> None:
    """Notes whether the last step could change a weight. Only a doubtful step is looked into further."""
    has_gradients = has_lr = False
    for runtime in runtimes:
        for sums in runtime.last.sums if runtime.last else ():
            has_gradients = has_gradients or any(sums.present)
        for group in runtime.run.groups:
            lr = group["lr"]
            if has_lr := has_lr or (group["params"] and (not getattr(lr, "is_cpu", True) or lr > 0)):
                break  # an lr on a device counts as positive, since reading it would wait
    watcher = flat_runs.WATCHERS.get(runtimes[0]) or flat_runs.start_watching(runtimes[0])
    watcher.steps_to_wait -= 1
    is_due = watcher.steps_to_wait <= 0 or watcher.assignments != new_layers.assignments
    if is_due or not (watcher.is_excused or (has_gradients and has_lr)):
        watcher.look(runtimes, has_gradients=has_gradients, has_lr=bool(has_lr), is_scaled=is_scaled)
