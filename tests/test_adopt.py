"""`adopt_state` and bitsandbytes' checkpoints, against the optimizers that made the state."""

import copy
import warnings

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Lion, MultiOptimizer, Muon, fuse
from fused_optim.adopt import adopt_state
from tests.support.models import Moe, mlp, train
from tests.support.peers import import_peer
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:param_groups leaves out", "ignore:Muon found no hidden"
)


def torchs_pair(model, optimizer=None):
    """Returns torch's Muon and AdamW after three steps, with the parameters that `optimizer` gives each."""
    groups = (optimizer or Muon(model)).param_groups
    hidden, rest = ([p for g in groups if g["use_muon"] == use for p in g["params"]] for use in (True, False))
    pair = torch.optim.Muon(hidden[::-1]), torch.optim.AdamW(rest[::-1])
    for one in pair:
        take_steps(one, range(3))
    return pair


def entries(*optimizers):
    return {param: dict(entry) for optimizer in optimizers for param, entry in optimizer.state.items()}


def test_torchs_muon_and_adamw_go_on_as_one():
    model = mlp()
    ours = Muon(
        model, lr=1e-3, adjust_lr_fn="original", adamw_betas=(0.9, 0.999), adamw_eps=1e-8, weight_decay=0.01
    )
    pair = torchs_pair(model, ours)
    pair[0].param_groups[0]["weight_decay"] = 0.01
    adopt_state(ours, *pair)
    start, twins = copy.deepcopy(model), copy.deepcopy(pair)
    for optimizer in (ours, *twins):
        take_steps(optimizer, [3])
    origins = dict(zip(model.parameters(), start.parameters()))
    for source, twin in zip(pair, twins):
        for param, expected in zip(params_of(source), params_of(twin)):
            for key, value in twin.state[expected].items():
                torch.testing.assert_close(ours.state[param][key], value)
            change = expected - origins[param]
            # torch orthogonalises in bfloat16. Without the momentum, the error is above 100%.
            assert (param - expected).norm() < (0.1 if twin is twins[0] else 1e-3) * change.norm()


def test_the_state_is_copied_and_the_options_are_kept():
    pair = torchs_pair(model := mlp())
    ours = Muon(model, lr=0.37, max_grad_norm=2.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.7)
    ours.step()
    scheduler.step()
    before, groups = list(map(snapshot, pair)), [dict(group) for group in ours.param_groups]
    adopt_state(ours, *pair)
    assert (ours.param_groups, ours.max_grad_norm) == (groups, 2.0)
    for param, entry in entries(*pair).items():
        assert_identical({key: ours.state[param][key] for key in entry}, entry)
    for entry in ours.state.values():
        for value in entry.values():
            value.zero_()
    assert_identical(list(map(snapshot, pair)), before)


def halves(model, **options):
    parts = {"layers": model.layers.parameters(), "rest": [model.embed.weight, model.out.weight]}
    return MultiOptimizer(model, {key: Muon(list(one), route=model, **options) for key, one in parts.items()})


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "int8", "master_weights": "remainder", "ema_decay": 0.9},
        {"master_weights": "float32", "algorithm": "normuon", "skip_above_median": 3},
        {},  # stochastic rounding, whose noise must go on
    ],
    ids=str,
)
@pytest.mark.parametrize("build", [Muon, halves])
def test_a_run_of_ours_goes_on_bit_for_bit(build, options):
    unbroken, model = Moe().bfloat16(), Moe().bfloat16()
    train(unbroken, expected := build(unbroken, **options), range(5))
    train(model, first := build(model, **options), range(3))
    adopt_state(second := build(model, **options), first)
    train(model, second, range(3, 5))
    assert_identical(snapshot(second), snapshot(expected))


@pytest.mark.parametrize(("old", "new"), [(Muon, halves), (halves, Muon)])
def test_one_optimizer_and_several_take_each_others_state(old, new):
    train(model := Moe(), first := old(model, skip_above=1e-9), [0])
    first.skip_above = None
    train(model, first, range(2))
    adopt_state(second := new(model), first)
    assert second.skipped_steps == 1
    for param in model.parameters():
        assert_identical(second.state[param], first.state[param])


def test_amsgrad_is_taken_dropped_with_a_warning_or_refused():
    model = mlp()
    take_steps(theirs := torch.optim.AdamW(model.parameters(), amsgrad=True), range(3))
    adopt_state(ours := AdamW(model, amsgrad=True), theirs)
    assert_identical(snapshot(ours), snapshot(theirs))
    with pytest.warns(UserWarning, match="max_exp_avg_sq of 0.weight and 5 more is not copied"):
        adopt_state(plain := AdamW(model), theirs)
    assert plain.state[model[0].weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    with pytest.raises(ValueError, match=r"0\.weight: amsgrad=True needs max_exp_avg_sq"):
        adopt_state(ours, plain)


def test_another_algorithm_starts_its_moments_again_but_keeps_the_master():
    model = mlp().bfloat16()
    take_steps(first := AdamW(model, master_weights="float32"), range(2))
    for kind, key in ((Muon, "momentum_buffer"), (Lion, "exp_avg")):
        with pytest.warns(UserWarning, match=r"\.weight.* under another algorithm"):
            adopt_state(second := kind(model, master_weights="float32"), first)
        entry = second.state[model[2].weight]
        assert (entry.keys(), entry[key].any(), entry["step"]) == ({"step", key, "master_param"}, False, 0)
        assert_identical(entry["master_param"], first.state[model[2].weight]["master_param"])


def test_a_parameter_without_a_source_keeps_its_state_or_is_named():
    muon, adamw = torchs_pair(model := mlp())
    with pytest.warns(
        UserWarning, match="bias and . more is in none of the other optimizers|weight and . more is in none"
    ):
        adopt_state(ours := Muon(model), muon)
    adopt_state(ours, adamw)
    for param, entry in entries(muon, adamw).items():
        assert_identical({key: ours.state[param][key] for key in entry}, entry)


def test_state_that_is_left_behind_and_sources_without_state_are_named():
    model = mlp()
    theirs = torch.optim.AdamW(model.named_parameters())
    with pytest.warns(UserWarning, match="no state to adopt"):
        adopt_state(AdamW(model), theirs)
    take_steps(theirs, [0])
    with pytest.warns(UserWarning, match=r"2\.weight and 3 more is not in the adopting optimizer"):
        adopt_state(AdamW(model[0]), theirs)


def test_a_parameter_that_is_frozen_now_keeps_its_moments():
    take_steps(theirs := torch.optim.AdamW((model := mlp()).parameters()), range(2))
    model[2].requires_grad_(False)
    adopt_state(ours := AdamW(model), theirs)
    assert_identical(ours.state[model[2].weight], theirs.state[model[2].weight])


def test_bad_input_changes_nothing():
    model = Moe()
    train(model, ours := halves(model), [0])
    take_steps(theirs := torch.optim.AdamW(model.named_parameters()), [0])
    train(model, damaged := Muon(model), range(2))
    damaged.state[model.out.weight]["exp_avg"] = torch.zeros(3)  # in the second child
    before = snapshot(ours)
    for arguments, error, message in [
        ((theirs, ours), TypeError, "must be one of fused_optim's"),
        ((ours,), TypeError, "needs at least one optimizer"),
        ((ours, theirs.state_dict()), TypeError, "optimizer objects, but got a dict"),
        ((ours, torch.optim.SGD(model.parameters(), momentum=0.9)), TypeError, "cannot read .*SGD"),
        ((ours, ours), ValueError, "its own state"),
        ((ours, theirs, theirs), ValueError, "embed.weight is in two"),
        ((ours, AdamW(Moe())), ValueError, "same model object"),
        ((ours, damaged), ValueError, r"out\.weight: saved exp_avg has shape \(3,\)"),
    ]:
        with pytest.raises(error, match=message):
            adopt_state(*arguments)
    with pytest.raises(UserWarning, match="another algorithm"):  # which this file makes an error
        adopt_state(ours, theirs)
    assert_identical(snapshot(ours), before)


def test_the_errors_of_a_checkpoint_that_needs_it_name_it():
    model = mlp()
    hidden = [
        (name, p) for g in Muon(model).param_groups[:1] for name, p in zip(g["param_names"], g["params"])
    ]
    for theirs in (
        *torchs_pair(model),
        torch.optim.Muon(hidden),
        torch.optim.AdamW(model.named_parameters()),
    ):
        with pytest.raises(ValueError, match=r"adopt_state\(optimizer, \*others\)"):
            Muon(model).load_state_dict(theirs.state_dict())


@pytest.mark.slow
def test_accelerates_wrappers():
    from accelerate import Accelerator

    pair = torchs_pair(model := mlp())
    ours, *wrapped = Accelerator(cpu=True).prepare(Muon(model), *pair)
    adopt_state(ours, *wrapped)
    adopt_state(again := Muon(model), ours)
    for param, entry in entries(*pair).items():
        assert_identical({key: again.state[param][key] for key in entry}, entry)


@pytest.mark.ranks
@pytest.mark.parametrize("layout", ["fsdp", "zero"])
def test_sharded_state(layout):
    from torch.distributed.fsdp import fully_shard

    model, options = mlp(), {}
    if layout == "fsdp":
        fully_shard(
            model, mesh=torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        )
    else:
        options = {"process_group": torch.distributed.group.WORLD, "use_distributed_optimizer": True}
    whole = mlp()
    theirs, expected = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(whole.parameters())
    sharded, last = AdamW(model, **options), AdamW(model)
    for step, optimizer in enumerate((theirs, sharded, last)):
        if step:
            adopt_state(optimizer, (theirs, sharded)[step - 1])
        for one, own in ((model, optimizer), (whole, expected)):
            one(torch.full((8,), step + 1.0)).sum().backward()
            own.step()
            own.zero_grad()
    for ours, reference in zip(snapshot(last), snapshot(expected)):
        full = {
            key: value.full_tensor() if hasattr(value, "placements") else value for key, value in ours.items()
        }
        torch.testing.assert_close(full, reference)


# bitsandbytes


def bitsandbytes_run(name):
    """The first weight has 8-bit state, with a short last block. The bias is too small for that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        bnb = import_peer("bitsandbytes")
        theirs = getattr(bnb.optim, name)(
            (model := nn.Linear(70, 70)).parameters(), lr=0.01, weight_decay=0.1
        )
        take_steps(theirs, range(3))
    return bnb, model, theirs


@pytest.mark.slow
@pytest.mark.parametrize("way", ["live", "file", "older file"])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "PagedAdamW8bit", "Adam8bit"])
def test_the_next_step_is_that_of_bitsandbytes(name, way):
    _, model, theirs = bitsandbytes_run(name)
    ours = AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    if way == "live":
        adopt_state(ours, theirs)
    else:  # older releases saved the entries as they are
        saved = theirs.state_dict() if way == "file" else torch.optim.Optimizer.state_dict(theirs)
        ours.load_state_dict(through_a_file(saved))
    assert "t_alpha" not in ours.param_groups[0]
    start = copy.deepcopy(model.state_dict())
    take_steps(ours, [3])
    found = copy.deepcopy(model.state_dict())
    model.load_state_dict(start)
    take_steps(theirs, [3])
    torch.testing.assert_close(found, model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("block", [256, 2048])
def test_8_bit_moments_are_what_bitsandbytes_decodes(block, monkeypatch):
    monkeypatch.setattr("fused_optim.state.bitsandbytes._SLAB", 2048)
    bnb, model, theirs = bitsandbytes_run("AdamW8bit")
    entry, expected = theirs.state[model.weight], {}
    for number, key in enumerate(("exp_avg", "exp_avg_sq"), 1):
        values = torch.randn(70, 70) ** number
        codes, how = bnb.functional.quantize_blockwise(values, code=entry[f"qmap{number}"], blocksize=block)
        entry.update({f"state{number}": codes, f"absmax{number}": how.absmax})
        expected[key] = bnb.functional.dequantize_blockwise(codes, how)
    adopt_state(ours := AdamW(model), theirs)
    assert_identical({key: ours.state[model.weight][key] for key in expected}, expected)

    adopt_state(narrow := AdamW(model, state_dtype="int8"), theirs)
    assert narrow.state[model.weight]["exp_avg"].dtype == torch.int8
    found = narrow.state_dict()["state"][0]["exp_avg"]
    assert (found - expected["exp_avg"]).norm() < 0.04 * expected["exp_avg"].norm()  # one more rounding


@pytest.mark.slow
def test_the_rest_of_bitsandbytes_is_refused():
    for name in ("Lion8bit", "AdEMAMix8bit"):
        _, model, theirs = bitsandbytes_run(name)
        with pytest.raises(TypeError, match=f"cannot read the state of bitsandbytes.*{name}"):
            adopt_state(AdamW(model), theirs)
        with pytest.raises(ValueError, match="only Adam's and AdamW's state"):
            AdamW(model.parameters()).load_state_dict(theirs.state_dict())
        with pytest.warns(UserWarning, match="moments are reset"):
            AdamW(model.parameters()).load_state_dict(theirs.state_dict(), keep_options=True)
    _, model, theirs = bitsandbytes_run("AdamW8bit")
    theirs.state[model.weight]["absmax2"] = torch.ones(7)
    with pytest.raises(ValueError, match=r"\['params'\]\[0\]: bitsandbytes' absmax2 has shape \(7,\)"):
        AdamW(model).load_state_dict(theirs.state_dict())


def test_a_rule_may_use_the_names_of_bitsandbytes():
    def rule(grad, state1, state2, *, betas=(0.9, 0.99)):
        return state1 + state2, state1 + grad, state2 - 2 * grad

    kind = fuse(rule)
    take_steps(first := kind(model := mlp()), range(2))
    (second := kind(model)).load_state_dict(first.state_dict())
    adopt_state(third := kind(model), second)
    assert_identical(snapshot(third), snapshot(first))
