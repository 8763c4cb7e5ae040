"""`first_routing.pt` is a release's own output. Never write it again.

That release gave this model's router to Muon, and took its experts for (out, in).
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from fused_optim import AdamW, Muon, load_checkpoint
from tests.support.fixtures import released
from tests.support.models import Moe, by_name, train
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def saved():
    return released("first_routing.pt")


@pytest.fixture
def model(saved):
    model = Moe(layers=1)
    model.load_state_dict(saved["model"])
    return model


def assert_carries_on(model, optimizer, scheduler, saved):
    scheduler.load_state_dict(saved["scheduler"])
    assert_identical(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    train(model, optimizer, range(2, 4), scheduler)
    # Another BLAS rounds otherwise, which Newton-Schulz magnifies.
    torch.testing.assert_close(model.state_dict(), saved["model_after_two_more_steps"], rtol=0, atol=1e-4)


def test_loading_keeps_the_saved_groups_and_says_so(model, saved):
    optimizer = Muon(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    assert not by_name(optimizer, "use_muon")["layers.0.gate.weight"]
    with pytest.warns(
        UserWarning, match=r"algorithm for layers.0.gate.weight\. The checkpoint's algorithm is used"
    ):
        optimizer.load_state_dict(saved["optimizer"])
    assert_carries_on(model, optimizer, scheduler, saved)


def test_one_call_carries_a_distributed_checkpoint_over(model, saved, tmp_path):
    dcp.save({"optimizer": saved["distributed"]}, checkpoint_id=tmp_path)
    optimizer = Muon(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.9**t)
    with pytest.warns(UserWarning, match="The checkpoint's algorithm is used"):
        load_checkpoint(optimizer, tmp_path)
    assert_carries_on(model, optimizer, scheduler, saved)


def test_a_distributed_checkpoint_opens_in_groups_built_from_its_own(model, saved, tmp_path):
    dcp.save({"optimizer": saved["distributed"]}, checkpoint_id=tmp_path / "step")
    dcp_to_torch_save(tmp_path / "step", tmp_path / "step.pt")
    saved_groups = torch.load(tmp_path / "step.pt")["optimizer"]["param_groups"]
    params = dict(model.named_parameters())
    optimizer = Muon([g | {"params": [(n, params[n]) for n in g["param_names"]]} for g in saved_groups])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.9**t)

    template = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(template, checkpoint_id=tmp_path / "step")
    set_optimizer_state_dict(model, optimizer, template["optimizer"])
    assert_carries_on(model, optimizer, scheduler, saved)


@pytest.mark.filterwarnings("ignore:The checkpoint and this optimizer disagree")
def test_a_damaged_one_leaves_the_groups_alone(model, saved):
    optimizer = Muon(model)
    before = by_name(optimizer, "use_muon")
    saved["optimizer"]["state"][0]["momentum_buffer"] = torch.ones(1, 1)
    with pytest.raises(ValueError, match="saved momentum_buffer has shape"):
        optimizer.load_state_dict(saved["optimizer"])
    assert by_name(optimizer, "use_muon") == before


def test_adamws_checkpoint_does_not_turn_muon_into_adamw(model):
    with pytest.raises(ValueError, match="this group uses Muon, but the saved group did not"):
        Muon(model).load_state_dict(AdamW(model.named_parameters()).state_dict())
