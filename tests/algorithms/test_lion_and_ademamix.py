import copy
import dataclasses
import pickle
import runpy
from pathlib import Path

import pytest
import torch

from fused_optim import AdamW, AdEMAMix, Lion, Muon, OptimizerConfig, build_optimizer, describe
from tests.support import rules
from tests.support.models import Moe, mlp, train
from tests.support.modes import MODES
from tests.support.peers import import_peer
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, snapshot, take_steps, through_a_file, twin

WARM = {"betas": (0.8, 0.9, 0.99), "alpha": 3, "eps": 0.01, "alpha_warmup_steps": 3, "beta3_warmup_steps": 4}
CASES = [
    (Lion, rules.lion, {}),
    (Lion, rules.lion, {"betas": (0.0, 0.5)}),
    (AdEMAMix, rules.ademamix, {}),
    (AdEMAMix, rules.ademamix, WARM),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-6)])
@pytest.mark.parametrize(("kind", "formula", "options"), CASES)
def test_against_float64(target, kind, formula, options, dtype, tolerance):
    param, state = target.param(1100, dtype=dtype), {}
    expected = param.detach().cpu().double().clone()
    optimizer = kind([param], lr=0.1, weight_decay=0.1, backend=target.backend, **options)
    for seed in range(6):
        take_steps(optimizer, [seed])
        expected = 0.99 * expected - 0.1 * formula(param.grad.cpu().double(), state, **options)
    found = {key: value.cpu().double() for key, value in optimizer.state[param].items() if key != "step"}
    torch.testing.assert_close(param.detach().cpu().double(), expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(
        found, {key: state[key] for key in state.keys() - {"t"}}, rtol=0, atol=tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        (Lion, {}, {}),
        (AdEMAMix, {}, {}),
        (AdEMAMix, {"alpha_warmup_steps": 7, "beta3_warmup_steps": 7}, {"t_alpha_beta3": 7}),
    ],
)
def test_against_pytorch_optimizer(kind, ours, theirs):
    peer = getattr(import_peer("pytorch_optimizer"), kind.__name__)
    other, shared = twin(param := CPU.param(30, 7, dtype=torch.float64)), {"lr": 0.01, "weight_decay": 0.1}
    take_steps(kind([param], **shared, **ours), range(12))
    take_steps(peer([other], **shared, **theirs, weight_decouple=True), range(12))
    torch.testing.assert_close(param, other, rtol=0, atol=1e-7)


@pytest.mark.slow
def test_lion_goes_on_from_pytorch_optimizers_checkpoint():
    param = CPU.param(30, 7, dtype=torch.float64)
    take_steps(theirs := import_peer("pytorch_optimizer").Lion([param], lr=0.01), range(3))
    (ours := Lion([other := twin(param)], lr=0.01)).load_state_dict(through_a_file(theirs.state_dict()))
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(3, 6))
    torch.testing.assert_close(other, param)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_narrow_slow_average_still_moves(state_dtype):
    """Each step adds a ten-thousandth, which rounding to nearest would lose."""
    param = CPU.param(4096)
    optimizer = AdEMAMix([param], state_dtype=state_dtype)
    saved = optimizer.state_dict()
    saved["state"][0] |= {"exp_avg_slow": torch.full((4096,), 0.5), "step": torch.tensor(1.0)}
    optimizer.load_state_dict(saved)
    param.grad.fill_(1)
    for _ in range(500):
        optimizer.step()
    mean = optimizer.state_dict()["state"][0]["exp_avg_slow"].float().mean().item()
    assert mean == pytest.approx(1 - 0.5 * 0.9999**500, abs=3e-3)


@pytest.mark.filterwarnings("ignore:The gradient of")
@pytest.mark.parametrize("kind", [Lion, AdEMAMix])
@pytest.mark.parametrize("precision", ["float32", "nearest", *MODES])
def test_the_cpus_compiled_loops_have_the_interpreters_bits(kind, precision):
    """A step that tracks norms is interpreted."""
    plain = {"float32": (torch.float32, {}), "nearest": (torch.bfloat16, {"master_weights": "nearest"})}
    (dtype, options), found = (MODES | plain)[precision], []
    for tracks in (False, True):
        torch.manual_seed(0)
        param = CPU.param(20011, dtype=dtype)
        optimizer = kind([param], lr=0.01, weight_decay=0.1, ema_decay=0.5, track_norms=tracks, **options)
        take_steps(optimizer, range(2))
        param.grad[[1000, 9001]] = torch.nan
        optimizer.step()
        found.append(snapshot(optimizer))
    assert_identical(*found)
    assert found[0][0]["param"].isfinite().all()


def test_the_compiled_rules_are_todays():
    folder = Path(__file__).parents[2] / "csrc"
    made = runpy.run_path(folder / "make_known_rules.py")["header"]()
    assert (folder / "known_rules.h").read_text(encoding="utf-8") == made, "run csrc/make_known_rules.py"


def test_one_muon_has_groups_of_each(target):
    names, kinds = ("lion", "ademamix", "adamw", "muon"), (Lion, AdEMAMix, AdamW, Muon)
    params, shared = (
        [target.param(16, 32) for _ in names],
        {"lr": 0.1, "weight_decay": 0.1, "backend": target.backend},
    )
    alone = [
        kind([twin(p)], **shared, **{"betas": (0.9, 0.95)} if kind is AdamW else {})
        for kind, p in zip(kinds, params)
    ]
    mixed = Muon([{"params": [param], "algorithm": name} for param, name in zip(params, names)], **shared)
    for optimizer in (mixed, *alone):
        take_steps(optimizer, range(2))
    assert_identical(snapshot(mixed), [snapshot(optimizer)[0] for optimizer in alone])


def algorithms(optimizer):
    return {line.split()[1] for line in describe(optimizer).splitlines() if line[0].isdigit()}


def options_of(optimizer, key="betas"):
    return {group[key] for group in optimizer.param_groups if not group.get("use_muon")}


def from_config(**fields):
    return lambda model: OptimizerConfig.from_dict({"bf16": False, **fields}).build_optimizer(model)


LION, MIX = {(0.9, 0.99)}, {(0.9, 0.999, 0.9999)}
EMBED = {"pattern": "embed", "algorithm": "adamw"}


@pytest.mark.parametrize(
    ("build", "names", "betas"),
    [
        (lambda m: build_optimizer(m, optimizer_type="Lion"), {"Lion"}, LION),
        (lambda m: build_optimizer(m, optimizer_type="lion", betas="0.9, 0.95"), {"Lion"}, {(0.9, 0.95)}),
        (lambda m: build_optimizer(m, optimizer_type="ademamix", alpha="2"), {"AdEMAMix"}, MIX),
        (
            lambda m: build_optimizer(m, 1e-3, [0.8, 0.9], optimizer_type="ademamix"),
            {"AdEMAMix"},
            {(0.8, 0.9, 0.9999)},
        ),
        (lambda m: Muon(m, other_algorithm="lion"), {"Muon", "Lion"}, LION),
        (lambda m: Muon(m, algorithm="normuon", other_algorithm="ademamix"), {"NorMuon", "AdEMAMix"}, MIX),
        (
            lambda m: Muon(m, other_algorithm="lion", rules=[EMBED]),
            {"Muon", "Lion", "AdamW"},
            LION | {(0.9, 0.95)},
        ),
        (
            lambda m: Muon(m, rules=[EMBED | {"algorithm": "ademamix", "betas": "0.1,0.2,0.3"}]),
            {"Muon", "AdEMAMix", "AdamW"},
            {(0.1, 0.2, 0.3), (0.9, 0.95)},
        ),
        (
            lambda m: build_optimizer(m, 1e-3, (0.5, 0.6), optimizer_type="muon", other_algorithm="lion"),
            {"Muon", "Lion"},
            {(0.5, 0.6)},
        ),
        (from_config(optimizer="lion"), {"Lion"}, LION),
        (from_config(optimizer="lion", adam_beta1=0.95), {"Lion"}, {(0.95, 0.99)}),
        (from_config(optimizer="ademamix", adam_beta2="0.95"), {"AdEMAMix"}, {(0.9, 0.95, 0.9999)}),
        (from_config(optimizer="lion", betas=[0.9, 0.999]), {"Lion"}, {(0.9, 0.999)}),
        (from_config(optimizer="ademamix", betas=[0.1, 0.2, 0.3]), {"AdEMAMix"}, {(0.1, 0.2, 0.3)}),
        (from_config(optimizer="muon", muon_scalar_optimizer="lion"), {"Muon", "Lion"}, LION),
    ],
)
def test_they_can_be_chosen_wherever_adamw_can(build, names, betas, recwarn):
    optimizer = build(Moe())
    assert (algorithms(optimizer), options_of(optimizer)) == (names, betas)
    take_steps(optimizer, [0])
    (again := build(Moe())).load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(again.state_dict()["state"], optimizer.state_dict()["state"])
    assert not recwarn.list


def test_muons_eps_and_decay_are_not_ademamixs():
    optimizer = Muon([{"params": [CPU.param(3)], "use_muon": False}], eps=0.5, other_algorithm="ademamix")
    optimizer.add_param_group({"params": [CPU.param(3)], "algorithm": "ademamix", "alpha": 2})
    assert (options_of(optimizer, "eps"), options_of(optimizer, "alpha")) == ({1e-8}, {5, 2})


@pytest.mark.parametrize("build", [Lion, AdEMAMix, lambda model: Muon(model, other_algorithm="ademamix")])
def test_one_cycle_moves_the_first_beta(build):
    optimizer = build(model := Moe())
    (later,) = {betas[1:] for betas in options_of(optimizer)}
    train(model, optimizer, range(3), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, pct_start=0.4))
    assert options_of(optimizer) == {(0.85, *later)}


@pytest.mark.parametrize(
    ("before", "after"), [(AdamW, Lion), (Lion, AdamW), (AdamW, AdEMAMix), (AdEMAMix, Lion)]
)
def test_a_change_of_algorithm_starts_the_state_again(before, after):
    take_steps(old := before([param := CPU.param(5)]), range(2))
    new, fresh = after([param]), after([twin(param)])
    with pytest.raises(ValueError, match="keep_options=True"):
        new.load_state_dict(old.state_dict())
    with pytest.warns(UserWarning, match="moments are reset"):
        new.load_state_dict(old.state_dict(), keep_options=True)
    for optimizer in (new, fresh):
        take_steps(optimizer, [3])
    assert_identical(snapshot(new), snapshot(fresh))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: Lion(m, betas=(0.9, 1.0)), r"betas\[1\] must be"),
        (lambda m: AdEMAMix(m, betas=(0.9, 0.99)), "betas must be 3 numbers"),
        (lambda m: AdEMAMix(m, alpha=-1), "alpha must be at least 0"),
        (lambda m: AdEMAMix(m, eps=0), "eps must be above 0"),
        (lambda m: Muon(m, algorithm="lion"), "pass other_algorithm='lion'"),
        (lambda m: Muon(m, other_algorithm="loin"), "Did you mean 'lion'"),
        (lambda m: Muon(m, other_algorithm="lion", adamw_betas=(0.5, 0.5)), "contradict other_algorithm"),
        (
            lambda m: Muon(m, rules=[{"pattern": "bias", "algorithm": "lion", "alpha": 2}]),
            "alpha contradicts",
        ),
        (lambda m: AdamW(m, rules=[{"pattern": "bias", "algorithm": "lion"}]), "Only Muon"),
        (lambda m: Lion([{"params": m.parameters(), "algorithm": "adamw"}]), "contradicts this optimizer"),
        (lambda m: build_optimizer(m, alpha=2), "alpha is not an option of AdamW"),
        (lambda m: build_optimizer(m, optimizer_type="lion", eps=1e-6), "eps is not an option of Lion"),
        (lambda m: build_optimizer(m, optimizer_type="lion", amsgrad=True), "amsgrad contradicts"),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(mlp())


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        dataclasses.replace,
        lambda config: pickle.loads(pickle.dumps(config)),
        lambda config: OptimizerConfig.from_dict(dataclasses.asdict(config)),
    ],
)
def test_a_copy_of_a_config_has_lions_betas(copied):
    config = copied(OptimizerConfig(optimizer="lion"))
    assert config.betas == config.build_optimizer(torch.nn.Linear(2, 2)).defaults["betas"] == (0.9, 0.99)


def test_a_configs_betas_follow_its_optimizer_unless_they_were_given():
    config, model = pickle.loads(pickle.dumps(OptimizerConfig())), torch.nn.Linear(2, 2)
    assert dataclasses.replace(config, optimizer="lion", betas=(0.9, 0.999)).betas == (0.9, 0.999)
    assert config.build_optimizer(model, optimizer_type="lion").defaults["betas"] == (0.9, 0.99)
    config.optimizer = "lion"
    assert config.betas == (0.9, 0.99)
    config.betas, config.optimizer = (0.9, 0.99), "adam"
    assert config.build_optimizer(model).defaults["betas"] == (0.9, 0.99)
