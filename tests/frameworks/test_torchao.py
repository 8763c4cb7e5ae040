"""torchao's float8 training, whose all-gather under FSDP2 wraps each shard in a tensor subclass."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from fused_optim import AdamW, Muon
from tests.support.checkpoints import shared_folder

RANKS = 2
pytestmark = pytest.mark.ranks

LR = 3e-3


@functools.cache
def _set_up():
    """Gloo has no float8, so it gathers bytes."""

    def as_bytes(gather):
        def gathering(*args, **kwargs):
            def view(one):
                return one.view(torch.uint8) if torch.is_tensor(one) and one.itemsize == 1 else one

            return gather(*map(view, args), **{key: view(value) for key, value in kwargs.items()})

        return gathering

    for name in {"all_gather_single", "all_gather_into_tensor"} & vars(dist).keys():
        setattr(dist, name, as_bytes(getattr(dist, name)))


def _plain_model():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(2))
    return nn.Sequential(*blocks)


def _float8_model():
    _set_up()
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    model = convert_to_float8_training(_plain_model(), config=config)
    for module in (*model, model):
        fully_shard(module)
    assert type(model[0][0].weight.to_local()) is WeightWithDynamicFloat8CastTensor
    return model


def _build(kind, model, **options):
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    if kind is Muon:
        groups[1]["use_muon"] = False
    return kind(groups, lr=LR, **options)


def _backward(model, step):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)
    model.zero_grad()
    inputs = torch.randn(RANKS, 16, 32, generator=torch.Generator().manual_seed(step))[dist.get_rank()]
    (model(inputs) - inputs).square().sum().backward()


def _whole(tensor):
    own = tensor.detach().to_local()
    return DTensor.from_local(
        getattr(own, "_tensor", own), tensor.device_mesh, tensor.placements
    ).full_tensor()


def _train(model, optimizer, steps):
    for step in steps:
        _backward(model, step)
        optimizer.step()
    return list(map(_whole, model.parameters()))


def _assert_follows(weights, expected):
    assert_close(weights, expected, rtol=0, atol=LR / 1000)


def test_adamw_follows_torchs():
    ours, torchs = _float8_model(), _float8_model()
    expected = _train(torchs, _build(torch.optim.AdamW, torchs), range(4))
    _assert_follows(_train(ours, _build(AdamW, ours), range(4)), expected)


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_it_follows_plain_copies_with_ordinary_state(kind, backend):
    """A backend that is named never falls back."""
    model, plain = _float8_model(), _plain_model()
    optimizer, reference = _build(kind, model, max_grad_norm=1.0, backend=backend), _build(kind, plain)
    for step in range(4):
        _backward(model, step)
        for copy, param in zip(plain.parameters(), model.parameters()):
            copy.grad = _whole(param.grad).clone()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        reference.step()
        assert_close(optimizer.grad_norm, norm, rtol=1e-5, atol=0)
    _assert_follows(list(map(_whole, model.parameters())), list(plain.parameters()))
    moments = [one for entry in optimizer.state.values() for key, one in entry.items() if key != "step"]
    assert {type(one.to_local()) for one in moments} == {torch.Tensor}


def test_a_resume_is_exact(kind):
    def state_of(model, optimizer):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))

    unbroken, resumed = ((model, _build(kind, model)) for model in (_float8_model(), _float8_model()))
    _train(*unbroken, range(2))
    with shared_folder() as folder:
        dcp.save(state_of(*unbroken), checkpoint_id=folder)
        dcp.load(loaded := state_of(*resumed), checkpoint_id=folder)
    set_state_dict(*resumed, **loaded)
    assert_close(_train(*resumed, range(2, 4)), _train(*unbroken, range(2, 4)), rtol=0, atol=0)
