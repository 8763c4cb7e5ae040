"""What users do to tensors between steps must never leave a kernel with a stale view of them."""

import weakref

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.targets import CPU
from tests.support.tensors import Fenced, assert_identical, params_of, snapshot, take_steps, twin


def tensors_of(optimizer):
    return params_of(optimizer) + [value for entry in optimizer.state.values() for value in entry.values()]


def replace_data(optimizer):
    for tensor in tensors_of(optimizer):
        tensor.data = tensor.data.clone()


def misalign_data(optimizer):
    for tensor in tensors_of(optimizer):
        tensor.data = Fenced(tensor.data, "misaligned", tensor.device).tensor


def replace_state_tensors(optimizer):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = Fenced(value, "reversed", value.device).tensor


def replace_state_dicts(optimizer):
    optimizer.state = {p: {k: v.clone() for k, v in entry.items()} for p, entry in optimizer.state.items()}


def replace_parameters(optimizer):
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            group["params"][index] = new = twin(old)
            optimizer.state[new] = optimizer.state.pop(old)


def use_plain_step_counts(optimizer):
    for entry in optimizer.state.values():
        entry["step"] = int(entry["step"])


def reallocate_storage(optimizer):
    for param in params_of(optimizer):
        values, storage = param.detach().clone(), param.untyped_storage()
        storage.resize_(2 * storage.nbytes())
        param.data.copy_(values)


@pytest.mark.parametrize(
    "change",
    [
        replace_data,
        misalign_data,
        replace_state_tensors,
        replace_state_dicts,
        replace_parameters,
        use_plain_step_counts,
        reallocate_storage,
    ],
)
def test_replaced_tensors_are_the_ones_updated(target, kind, change):
    changed, untouched = mixed_optimizer(kind, target), mixed_optimizer(kind, target)
    take_steps(changed, [0])
    change(changed)
    take_steps(changed, [1])
    take_steps(untouched, [0, 1])
    assert_identical(snapshot(changed), snapshot(untouched))


def test_another_layout_at_the_same_address_is_noticed(target):
    ours = target.param(6, 6)
    optimizer = AdamW([ours], lr=0.1, backend=target.backend)
    theirs = twin(ours)
    oracle = torch.optim.AdamW([theirs], lr=0.1)
    for flip_grad, flip_param in [(False, False), (True, False), (False, True)]:
        for param, stepper in [(ours, optimizer), (theirs, oracle)]:
            param.grad = param.grad.T if flip_grad else param.grad
            param.data = param.data.T if flip_param else param.data
            stepper.step()
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_that_becomes_its_own_conjugate_is_noticed(target):
    ours = target.param(6, dtype=torch.complex64)
    theirs = twin(ours)
    optimizer, oracle = AdamW([ours], backend=target.backend), torch.optim.AdamW([theirs])
    for _ in range(3):
        optimizer.step()
        oracle.step()
        ours.grad, theirs.grad = ours.grad.conj(), theirs.grad.conj_physical()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("place", [0, 127, 128, 299])
@pytest.mark.slow
def test_one_changed_tensor_among_many_is_noticed(place):
    ours = [CPU.param(3, 3) for _ in range(300)]
    theirs = list(map(twin, ours))
    for params, optimizer in [(ours, AdamW(ours, lr=0.1)), (theirs, torch.optim.AdamW(theirs, lr=0.1))]:
        optimizer.step()
        params[5].grad = None
        optimizer.step()
        params[place].grad = params[place].grad.T
        optimizer.step()
        params[place].data = params[place].data.T
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_smaller_tensor_at_the_same_address_is_noticed(target):
    memory = target.randn(2000)
    param = nn.Parameter(memory)
    optimizer = AdamW([param], backend=target.backend)
    take_steps(optimizer, [0])
    param.grad, param.data = None, memory[:10]
    del optimizer.state[param]
    before = memory.clone()
    take_steps(optimizer, [1])
    assert (memory != before).nonzero().flatten().tolist() == list(range(10))
    assert optimizer.state[param]["step"] == 1


def test_a_model_can_be_cast_between_steps(target, kind):
    cast, rebuilt = mixed_optimizer(kind, target), mixed_optimizer(kind, target, torch.bfloat16)
    take_steps(cast, [0])
    for param, other in zip(params_of(cast), params_of(rebuilt)):
        param.grad, param.data = None, other.data.copy_(param).clone()
    rebuilt.load_state_dict(cast.state_dict())
    take_steps(cast, [1])
    take_steps(rebuilt, [1])
    assert_identical(snapshot(cast), snapshot(rebuilt))


def test_clearing_the_state_starts_again(target, kind):
    cleared, fresh = mixed_optimizer(kind, target, lr=0.0), mixed_optimizer(kind, target, lr=0.0)
    take_steps(cleared, [0])
    cleared.state.clear()
    take_steps(cleared, [1])
    take_steps(fresh, [1])
    assert_identical(snapshot(cleared), snapshot(fresh))


def test_interleaved_views_of_one_tensor_are_separate_parameters(target):
    whole = target.param(6, 8)
    memory = whole.detach().clone()
    slices = [
        (slice(None), slice(0, None, 2)),
        (slice(0, 3), slice(1, None, 2)),
        (slice(3, 6), slice(1, None, 2)),
    ]
    views = [nn.Parameter(memory[where]) for where in slices]
    for view, where in zip(views, slices):
        view.grad = whole.grad[where]
    AdamW(views, backend=target.backend).step()
    AdamW([whole], backend=target.backend).step()
    assert_identical(memory, whole.detach())


def test_two_parameters_can_share_a_gradient(target):
    first = target.param(40)
    second = twin(first)
    second.grad = first.grad
    optimizer = AdamW([first, second], backend=target.backend)
    optimizer.step()
    optimizer.step()
    assert_identical(first, second)
    assert optimizer.state[second]["step"] == 2


def test_frozen_parameters_get_no_state_until_they_thaw(target, kind):
    optimizer = mixed_optimizer(kind, target)
    frozen = params_of(optimizer)[0].requires_grad_(False)
    grad, frozen.grad = frozen.grad, None
    optimizer.step()
    assert frozen not in optimizer.state
    for unfrozen in (True, False, True):
        before = frozen.detach().clone()
        frozen.requires_grad_(unfrozen).grad = grad if unfrozen else None
        optimizer.step()
        assert torch.equal(frozen, before) != unfrozen
    assert [entry["step"] for entry in snapshot(optimizer)] == [2, 4, 4, 4]


def test_replaced_memory_is_freed_at_once(target, kind):
    """Trainers offload weights and state between steps to make room."""
    optimizer = mixed_optimizer(kind, target)
    optimizer.step()
    large = [t for t in tensors_of(optimizer) if t.ndim] + [p.grad for p in params_of(optimizer)]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in large]
    assert all(storage() is not None for storage in storages)
    del large
    optimizer.zero_grad()
    replace_state_tensors(optimizer)
    replace_data(optimizer)
    assert all(storage() is None for storage in storages)


def test_a_step_invalidates_old_graphs(target, kind):
    model = mlp().to(target.device)
    optimizer = model_optimizer(kind, model, backend=target.backend)
    loss = model(target.randn(2, 8)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_beyond_32_bits(target, kind):
    # Untouched pages cost nothing, so only the two rows are ever in memory.
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=target.device)
    near = target.param(2, 16, dtype=torch.bfloat16)
    far = nn.Parameter(memory.as_strided((2, 16), (2**31 + 5, 1)).copy_(near.detach()))
    far.grad = memory.as_strided((2, 16), (2**31 + 5, 1), 32).copy_(near.grad)
    for param in (near, far):
        kind([param], lr=0.5, max_grad_norm=1, backend=target.backend).step()
    assert_identical(far.detach(), near.detach())


@pytest.mark.huge
def test_a_tensor_of_more_than_two_billion_elements():
    count = 2**31 + 5
    param = nn.Parameter(torch.zeros(count, dtype=torch.bfloat16))
    param.grad = torch.ones(count, dtype=torch.bfloat16)
    optimizer = AdamW([param], lr=0.5, max_grad_norm=1e9, backend=CPU.backend)
    optimizer.step()
    assert [extreme.item() for extreme in param.aminmax()] == [-0.5, -0.5]
    assert optimizer.grad_norm.item() == pytest.approx(count**0.5)


def test_muon_normalises_neither_the_gradient_nor_the_momentum_in_place(target):
    param = target.param(8, 8, dtype=torch.bfloat16)
    grad = param.grad.clone()
    optimizer = Muon([param], momentum=0.5, nesterov=False, backend=target.backend)
    optimizer.step()
    assert_identical(param.grad, grad)
    assert_identical(optimizer.state[param]["momentum_buffer"], grad / 2)
