"""Without a GPU, on a stand-in. See tests/support/host_memory.py."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_optim import AdamW, MultiOptimizer, Muon
from fused_optim.state import offload
from tests.support.formulas import one_of_each
from tests.support.host_memory import apart_from_the_host
from tests.support.modes import every_mode
from tests.support.operations import Operations
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file

TARGET = Target("triton", "cuda") if HAS_GPU else CPU


@pytest.fixture
def allocations():
    with apart_from_the_host() as found:
        yield found


class Made(TorchDispatchMode):
    """Remembers, weakly, each storage that an operation has made."""

    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        made = (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
        self._storages.update(storage for storage in made if not any(storage is one for one in given))
        return result

    def on_the_device(self):
        """The sizes of those that are alive."""
        tensors = (torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in list(self._storages))
        return sorted(t.nbytes for t in tensors if t.nbytes and not offload.is_on_host(t))


def is_offloaded(optimizer):
    found = {
        offload.is_on_host(v) for entry in optimizer.state.values() for k, v in entry.items() if k != "step"
    }
    assert len(found) == 1
    return found.pop()


@every_mode
def test_a_run_that_offloads_saves_and_loads_has_the_same_bits(allocations, dtype, options):
    def build():
        params, optimizer = one_of_each(TARGET, dtype, **options)
        params[0].data = params[0].data.T.contiguous().T
        return optimizer

    ours, theirs = build(), build()
    for step in range(5):
        for optimizer in (ours, theirs):
            take_steps(optimizer, [step])  # which reloads
        assert not is_offloaded(ours)
        assert_identical(snapshot(ours), snapshot(theirs))
        ours.offload()
        ours.offload()
        saved = through_a_file(ours.state_dict())
        torch.testing.assert_close(
            saved["state"], theirs.state_dict()["state"], rtol=0, atol=0, check_device=False
        )
        if step == 1:
            ours.load_state_dict(saved)
            theirs.load_state_dict(theirs.state_dict())
        elif step == 2:
            for optimizer in (ours, theirs):
                optimizer.scale_weight_(params_of(optimizer)[0], 0.75)
            with ours.averaged(), theirs.averaged():
                assert_identical(params_of(ours), params_of(theirs))
        assert is_offloaded(ours)
        if step == 3:
            ours.reload()
            ours.reload()
            assert not is_offloaded(ours)
            storages = [v.untyped_storage() for e in ours.state.values() for k, v in e.items() if k != "step"]
            assert len(set(map(id, storages))) == len(storages)


@pytest.mark.parametrize("in_backward", [False, True])
def test_only_counters_stay_and_the_copies_are_few(allocations, in_backward):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).to(TARGET.device, torch.bfloat16)
    options = {
        "master_weights": "float32",
        "state_dtype": torch.int8,
        "ema_decay": 0.9,
        "max_workspace_bytes": 0,
    }
    optimizer = Muon(
        model, **options, max_grad_norm=None if in_backward else 1, skip_nonfinite=not in_backward
    )
    loss = model(torch.ones(32).to(model[0].weight)).sum()
    gc.disable()  # nothing may wait for the collector
    try:
        with Made() as made:
            if in_backward:
                with optimizer.step_in_backward(4):
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            assert sum(made.on_the_device()) > 6 * 32 * 32 * 9
            optimizer.offload()
        # Step counts, the clock, the norm and the skips. On the stand-in, the last step's sums show too.
        sums = [] if HAS_GPU or in_backward else [4 * 12 * 8]
        assert [size for size in made.on_the_device() if size > 4 * 12] == sums
    finally:
        gc.enable()
    assert allocations.call_count == 3  # float32, codes and scales


def test_the_last_steps_norms_can_still_be_read(allocations):
    _, optimizer = one_of_each(TARGET, track_norms=True)
    optimizer.step()
    norms = optimizer.norms()
    optimizer.offload()
    assert optimizer.norms() == norms


def test_a_failed_allocation_loses_nothing(allocations, monkeypatch):
    monkeypatch.setattr(offload, "COPY_BYTES", 400)
    ours, theirs = (one_of_each(TARGET)[1] for _ in range(2))
    for optimizer in (ours, theirs):
        optimizer.step()
    allocations.side_effect = [None, None, MemoryError]
    with pytest.raises(MemoryError):
        ours.offload()
    assert not is_offloaded(ours)
    allocations.side_effect = None
    ours.offload()

    class Full(TorchDispatchMode):
        copies = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.copies += operation is torch.ops.aten._to_copy.default
            if self.copies == 3:
                raise torch.OutOfMemoryError
            return operation(*args, **(kwargs or {}))

    with pytest.raises(torch.OutOfMemoryError), Full():
        ours.step()
    assert is_offloaded(ours)
    for optimizer in (ours, theirs):
        optimizer.step()
    assert_identical(snapshot(ours), snapshot(theirs))


def test_a_fresh_multi_optimizer_makes_its_state_on_the_host(allocations):
    model = nn.Linear(4, 4, device=TARGET.device)
    optimizer = MultiOptimizer(model, {"a": Muon([model.weight]), "b": AdamW([model.bias])})
    optimizer.offload()
    assert not optimizer.state
    optimizer.load_state_dict(optimizer.state_dict())
    assert is_offloaded(optimizer)
    optimizer.reload()
    assert not is_offloaded(optimizer)
    with pytest.raises(ValueError, match=r"offload\(\) needs every child"):
        MultiOptimizer(model, {"a": torch.optim.SGD(model.parameters())}).offload()


def test_on_the_cpu_the_state_stays_where_it_is():
    params, optimizer = one_of_each(CPU)
    optimizer.step()
    moment = optimizer.state[params[0]]["momentum_buffer"]
    optimizer.offload()
    optimizer.step()
    assert optimizer.state[params[0]]["momentum_buffer"] is moment


@pytest.mark.parametrize("by_data", [False, True])
def test_scratch_goes_with_state_that_a_trainer_moves(by_data):
    ours, theirs = (one_of_each(TARGET)[1] for _ in range(2))
    for _ in range(3):
        for optimizer in (ours, theirs):
            optimizer.step()
        scratch = ours._runtime.planner.plan.devices[0].memory.untyped_storage()
        assert scratch.nbytes()
        for entry in ours.state.values():
            for key, value in entry.items():
                if by_data:
                    value.data = value.clone()
                else:
                    entry[key] = value.clone()
        del value
        assert not scratch.nbytes()
    assert_identical(snapshot(ours), snapshot(theirs))


def test_asking_whether_there_is_state_makes_none(kind):
    model = nn.Linear(4, 4, bias=False)
    optimizer = kind(model.parameters())
    with Operations() as operations:
        assert not optimizer.state
        optimizer.state = optimizer.state
    assert not operations.counts
    assert get_optimizer_state_dict(model, optimizer)["state"]["weight"]["step"] == 0  # and no dummy step
    assert optimizer.state


@pytest.mark.parametrize(
    "read",
    [
        dict,
        list,
        copy.copy,
        copy.deepcopy,
        lambda s: pickle.loads(pickle.dumps(s)),
        lambda s: {} | s,
        lambda s: s.values(),
    ],
)
def test_any_other_read_makes_it(read):
    optimizer = AdamW([CPU.param(2)])
    assert isinstance(held := optimizer.state, dict)
    assert len(read(held)) == 1
    assert held
    assert optimizer.state
