"""`FusedOptim` in torchtitan's own CUDA graph of the optimizer, on the fake CUDA, which computes nothing."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.cuda import fake
from tests.cuda.fake.records import Launch, Message, Replay, Wait
from tests.cuda.models import layers, loss_of, sharded
from tests.frameworks.torchtitan_on_cpu import make_importable


def _build(options, is_graphed):
    from torch.distributed import init_device_mesh
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    from fused_optim.integrations.torchtitan import FusedOptim

    mesh = init_device_mesh("cuda", (2,))
    context = SimpleNamespace(pp_enabled=False, get_optional_mesh={"loss": mesh}.get)
    patterns = [AdamW.Config(pattern=r"^1\.", lr=2e-3), AdamW.Config(pattern=".*", lr=1e-3)]
    config = FusedOptim.Config(
        options=options,
        optimizer=OptimizersContainer.Config(optimizers=patterns),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=8),
        enable_cuda_graph=is_graphed,
    )
    model = sharded(layers(3), mesh=mesh)
    optim = config.build(
        model_parts=[model], parallelism_context=context, training_steps=16, pp_has_last_stage=True
    )
    loss_of(model).backward()  # its graph of the backward pass would keep these gradients' tensors
    return optim


def _options_in(flat):
    """Leaves out the values that were read from the fake's GPU."""
    found = {key: value for key, value in flat.items() if key.startswith("param_groups.")}
    found |= {key: type(value) for key, value in found.items() if key.endswith(".lr")}
    strings = (key for key in found if key.endswith(".fused_optim"))
    return found | {key: json.loads(found[key])["extras"] for key in strings}


def _work_of(log):
    triton = [launch.name for launch in log.of(Launch) if launch.library == "triton"]
    return triton, [(message.name, message.size) for message in log.of(Message)]


def _check_steps(optim):
    loss, logs = torch.zeros((), device="cuda"), []
    groups = optim.optimizers.optimizers[0].param_groups
    rates = [group["lr"] for group in groups]
    assert all(lr.is_cuda for lr in rates)
    assert len(set(map(id, rates))) == len(groups) > 1
    for step in range(4):
        # NCCL's watchdog may poll during a thread-local capture, but the fake knows only the global kind.
        torch.distributed.group.WORLD._wait_for_pending_works()
        with fake.recording() as log:
            norm = optim.step(loss, current_step=step)
        logs.append(log)
    _, ordinary, captured, replayed = logs
    assert all(_work_of(ordinary))
    assert _work_of(captured) == _work_of(ordinary)
    assert len(replayed.of(Replay)) == 1
    assert not any(_work_of(replayed))
    assert not replayed.of(Wait)
    assert norm.is_cuda
    assert all(group["lr"] is lr for group, lr in zip(groups, rates))  # so the replays see the schedule
    (scheduled,) = optim.lr_schedulers.get_host_lrs_per_scheduler()
    assert sorted(set(scheduled)) == pytest.approx([5 / 8 * 1e-3, 5 / 8 * 2e-3])


@pytest.mark.fake_cuda(ranks=2, fresh=True)
def test_its_graph_replays_our_step_and_leaves_the_checkpoint_as_it_was():
    make_importable()
    from torchtitan.distributed.cuda_graph import cuda_graph_teardown

    for options in ({}, {"optimizer_type": "muon"}):
        plain, graphed = (_build(options, is_graphed) for is_graphed in (False, True))
        expected = plain.optimizers.state_dict()
        assert _options_in(graphed.optimizers.state_dict()) == _options_in(expected)
        graphed.optimizers.load_state_dict(expected)
        _check_steps(graphed)
        assert graphed.optimizers.state_dict().keys() == expected.keys()
        cuda_graph_teardown()
