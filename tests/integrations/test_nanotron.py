import copy
import io
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon, MuP, ParametrizationMethod, build_optimizer
from fused_optim import get_custom_lr_for_named_parameters as get_groups
from fused_optim.integrations.nanotron import use_in_nanotron
from tests.support.models import Moe, by_name, train

STANDARD, SPECTRAL_MUP = ParametrizationMethod.STANDARD, ParametrizationMethod.SPECTRAL_MUP


def lrs(method, model):
    groups = get_groups(method, 1, model.named_parameters(remove_duplicate=False), model)
    assert all(group.keys() == {"lr", "named_params"} and type(group["lr"]) is float for group in groups)
    return {name: group["lr"] for group in groups for name, _ in group["named_params"]}


def test_standard_gives_every_parameter_the_lr_once():
    model = Moe(tied=True)
    assert lrs(STANDARD, model) == dict.fromkeys(dict(model.named_parameters()), 1)


@pytest.mark.parametrize("tied", [False, True])
def test_spectral_multiplies_matrices_by_their_aspect_ratio(tied):
    expected = {"layers.0.gate.weight": 3 / 8, "layers.0.experts.up": 2, "layers.0.experts.down": 1 / 2}
    expected |= {} if tied else {"out.weight": 11 / 8}
    assert {
        name: lr for name, lr in lrs(SPECTRAL_MUP, Moe(layers=1, tied=tied)).items() if lr != 1
    } == expected


class TensorParallelColumnLinear(nn.Linear):
    """As nanotron's, it has a shard's shape."""

    world_size = 2


class TensorParallelRowLinear(nn.Linear):
    world_size = 2


class RowParallelLinear(nn.Module):
    """As Megatron's."""

    output_size, input_size = 8, 32

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 16))


def test_layers_that_shard_by_hand_give_their_global_fans_and_muon_refuses_them():
    model = nn.Sequential(
        TensorParallelColumnLinear(8, 16), TensorParallelRowLinear(16, 8), RowParallelLinear()
    )
    model = nn.Sequential(model)
    assert [lrs(SPECTRAL_MUP, model)[f"0.{i}.weight"] for i in range(3)] == [4, 1 / 4, 1 / 4]
    for params in (model, get_groups(STANDARD, 1.0, model.named_parameters(), model)):
        with pytest.raises(ValueError, match=r"0\.0\.weight: its layer holds one tensor-parallel shard"):
            Muon(params)


def test_a_head_tied_to_another_stages_embedding_keeps_its_lr():
    stage = nn.ModuleDict({"lm_head": nn.Linear(8, 32, bias=False)})
    assert lrs(SPECTRAL_MUP, stage) == {"lm_head.weight": 4}
    vars(stage.lm_head.weight).update(is_tied=True, get_tied_info=lambda: SimpleNamespace(name="embedding"))
    assert lrs(SPECTRAL_MUP, stage) == {"lm_head.weight": 1}


def test_a_stage_without_parameters(kind):
    groups = get_groups(SPECTRAL_MUP, 1.0, [], nn.Identity())
    assert groups == []
    kind(groups).step()
    with pytest.raises(ValueError, match="empty parameter list"):
        kind([])


@pytest.mark.parametrize("build", [AdamW, lambda groups, model: build_optimizer(model, param_groups=groups)])
def test_adamw_takes_the_groups_and_saves_no_weight_in_them(build):
    ours, theirs = Moe(), Moe()
    groups = get_groups(SPECTRAL_MUP, 0.01, ours.named_parameters(), ours)
    optimizer = AdamW(groups, betas=(0.9, 0.95)) if build is AdamW else build(groups, ours)
    written_out = [{"params": [p], "lr": g["lr"]} for p, g in zip(theirs.parameters(), groups)]
    train(ours, optimizer, range(3))
    train(theirs, torch.optim.AdamW(written_out, betas=(0.9, 0.95)), range(3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not any("named_params" in group for group in optimizer.state_dict()["param_groups"])
    assert all(group.keys() == {"lr", "named_params"} for group in groups)


def test_muon_routes_the_groups_and_does_not_scale_twice():
    model = Moe(layers=1)
    groups = get_groups(SPECTRAL_MUP, 1.0, model.named_parameters(), model)
    for optimizer in (Muon(groups), build_optimizer(model, optimizer_type="muon", param_groups=groups)):
        for key in ("use_muon", "transposed"):
            assert by_name(optimizer, key) == by_name(Muon(model), key)
        assert by_name(optimizer, "lr")["layers.0.experts.up"] == 1
        assert by_name(optimizer, "adjust_lr_fn")["layers.0.experts.up"] == "spectral_unclamped"
        train(model, optimizer, [0])
    with pytest.raises(ValueError, match="mup= would scale again"):
        build_optimizer(model, param_groups=groups, mup=MuP())


def test_bad_input():
    model = Moe()
    with pytest.raises(ValueError, match="Did you mean 'SPECTRAL_MUP'"):
        get_groups("spectral", 1.0, model.named_parameters(), model)
    with pytest.raises(ValueError, match=r"embed\.weight is not a parameter of this model"):
        get_groups(STANDARD, 1.0, copy.deepcopy(model).named_parameters(), model)
    with pytest.raises(ValueError, match="both 'params' and 'named_params'"):
        AdamW([{"params": model.parameters(), "named_params": []}])


def stripped(groups):
    """As `NamedOptimizer` passes them on."""
    return [{"lr": group["lr"], "params": [param for _, param in group["named_params"]]} for group in groups]


def test_muon_routes_groups_that_have_lost_their_names():
    named, bare = Moe(layers=1), Moe(layers=1)
    for model, strip in ((named, list), (bare, stripped)):
        train(model, Muon(strip(get_groups(SPECTRAL_MUP, 0.01, model.named_parameters(), model))), range(2))
    torch.testing.assert_close(bare.state_dict(), named.state_dict(), rtol=0, atol=0)


def test_the_route_on_a_tensor_applies_to_no_other_group():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 16, bias=False), nn.Linear(16, 2))
    get_groups(SPECTRAL_MUP, 1.0, model.named_parameters(), model)
    first, second = model[0].weight, model[1].weight
    for params, lr, expected in (([second], 2.0, 1), ([second], 3.0, 3), ([second, first], 2.0, 2)):
        assert Muon([{"params": params, "lr": lr}]).param_groups[0]["lr"] == expected
    assert torch.equal(reloaded(second), second)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


ALONE = SimpleNamespace(**dict.fromkeys(("tp_pg", "pp_pg"), SimpleNamespace(size=lambda: 1)))


class Named:
    """Like nanotron's `NamedOptimizer` over float32 copies, and like its accumulator."""

    def __init__(self, model):
        named = model.named_parameters()
        self.parameters = {n: {"half": p, "fp32": p.detach().float().requires_grad_()} for n, p in named}
        self.copies = {name: pair["fp32"] for name, pair in self.parameters.items()}
        self.id_to_name = {id(tensor): name for name, tensor in self.copies.items()}
        self.optimizer = torch.optim.AdamW([{"params": [p]} for p in self.copies.values()], 0.01, (0.8, 0.9))

    param_groups = property(lambda self: self.optimizer.param_groups)

    def get_base_optimizer(self):
        return self.optimizer

    def step(self):
        for tensor in self.copies.values():
            tensor.grad = tensor.detach().cos()
        self.optimizer.step()


@pytest.fixture
def trainer(monkeypatch):
    def init(method, model, *_):
        named = Named(model)
        return named, SimpleNamespace(parameters=named.parameters, state_dict=lambda: named.copies)

    helpers = SimpleNamespace(init_optimizer_and_grad_accumulator=init)
    monkeypatch.setitem(sys.modules, "nanotron.helpers", helpers)
    monkeypatch.setitem(sys.modules, "nanotron.trainer", trainer := SimpleNamespace())
    return trainer


def init_optimizer(trainer, name="adamW", zero_stage=0):
    config = SimpleNamespace(
        optimizer_factory=SimpleNamespace(name=name, adam_beta1=0.8, adam_beta2=0.9, adam_eps=1e-8),
        learning_rate_scheduler=SimpleNamespace(learning_rate=0.01),
        weight_decay=0.01,
        zero_stage=zero_stage,
    )
    return trainer.init_optimizer_and_grad_accumulator(STANDARD, Moe(layers=1).bfloat16(), config, ALONE)


def test_adamw_takes_the_place_of_nanotrons(trainer):
    use_in_nanotron()
    (ours, accumulator), theirs = init_optimizer(trainer), Named(Moe(layers=1).bfloat16())
    assert isinstance(ours.optimizer, AdamW)
    for named in (ours, theirs, ours, theirs):
        named.step()
    torch.testing.assert_close(reloaded(accumulator.state_dict()), theirs.copies)
    assert not any(map(vars, accumulator.state_dict().values()))


def test_muons_8_bit_state_is_saved_by_name_and_loads(trainer):
    use_in_nanotron(optimizer_type="muon", state_dtype="int8")
    (first, _), (second, _) = init_optimizer(trainer), init_optimizer(trainer)
    first.step()
    saved = reloaded(first.state_dict())
    assert saved["names"] == dict(enumerate(first.copies))
    second.load_state_dict(saved, map_location="cpu")
    torch.testing.assert_close(second.state_dict()["state"], saved["state"], rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"0 is embed\.weight, but in the checkpoint it is other"):
        second.load_state_dict(saved | {"names": saved["names"] | {0: "other"}})


@pytest.mark.parametrize("options", [{"optimizer_type": "muon"}, {"master_weights": "float32"}])
def test_what_nanotron_cannot_reshard_is_refused(trainer, tmp_path, options):
    use_in_nanotron(**options)
    (tmp_path / "optimizer").mkdir()
    saved = {"parallelism": {"tp_size": "2", "pp_size": "1"}}
    (tmp_path / "optimizer" / "optimizer_config.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="Resume with tp=2 and pp=1"):
        trainer.load_optimizer(init_optimizer(trainer)[0], ALONE, tmp_path)


def test_what_stays_nanotrons_is_refused(trainer):
    for key in ("lr", "betas", "eps", "weight_decay", "max_grad_norm", "use_distributed_optimizer"):
        with pytest.raises(ValueError, match=f"{key} is controlled by nanotron"):
            use_in_nanotron(**{key: 1})
    with pytest.raises(ValueError, match="nanotron makes the groups"):
        use_in_nanotron(param_groups=[])
    with pytest.raises(ValueError, match="rule with frozen=True"):
        use_in_nanotron(rules=[{"pattern": "embed", "frozen": True}])
    with pytest.raises(TypeError, match="Did you mean 'state_dtype'"):
        use_in_nanotron(state_type="int8")
    assert not vars(trainer)
    use_in_nanotron(optimizer_type="muon")
    with pytest.raises(ValueError, match="Set zero_stage=0"):
        init_optimizer(trainer, zero_stage=1)
    with pytest.raises(ValueError, match="needs 'adamW'"):
        init_optimizer(trainer, name="sgd")
