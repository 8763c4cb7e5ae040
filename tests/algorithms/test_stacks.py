"""NorMuon, Sinkhorn, Hyperball and per-head Muon, against their formulas."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fused_optim import AdamW, Muon, OptimizerParamScheduler, describe
from tests.support.formulas import ONE_OF_EACH, RULES, Formulas, draw_options, one_of_each
from tests.support.modes import MODES, every_mode
from tests.support.reference import JORDAN
from tests.support.targets import CPU

LR = 0.05


def scrambled(tensor, rng):
    """The same values, in any order in memory, and misaligned."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    memory = tensor.new_empty(tensor.numel() + 1)[1:].view([tensor.shape[d] for d in order])
    return memory.permute([order.index(d) for d in range(tensor.ndim)]).copy_(tensor)


def run(target, cases, rng, dtype=torch.float64, steps=3, lay_out=lambda tensor, rng: tensor, **options):
    """Returns the optimizer, and each parameter with its start and its formulas."""
    params = [nn.Parameter(lay_out(0.1 * target.randn(*shape).to(dtype), rng)) for shape, _ in cases]
    runs = [
        (p, p.detach().cpu().double().clone(), Formulas(p, own, LR)) for p, (_, own) in zip(params, cases)
    ]
    groups = [{"params": [param], **own} for param, (_, own) in zip(params, cases)]
    optimizer = Muon(groups, LR, backend=target.backend, **options)
    for step in range(steps):
        for param, _, formulas in runs:
            uneven = target.randn(*param.shape) * target.randn(len(param), *[1] * (param.ndim - 1)).exp()
            param.grad = lay_out(uneven.to(dtype), rng) if step == 0 or rng.random() < 0.85 else None
            if param.grad is not None:
                formulas.step(param.grad)
        optimizer.step()
    return optimizer, runs


def assert_follows(optimizer, runs, limit):
    state = optimizer.state_dict()["state"]
    for index, (param, start, formulas) in enumerate(runs):
        pairs = [(state[index].get("master_param", param), formulas.weight)]
        pairs += [(state[index]["ema"], formulas.average)] if "ema_decay" in formulas.options else []
        for found, expected in pairs:
            error = (found.detach().cpu().double() - expected).norm() / (expected - start).norm()
            assert error < limit, (tuple(param.shape), formulas.options, error)


@pytest.mark.slow
def test_any_view_and_layout_follows_the_formulas_in_float64(target):
    for seed in range(1 if target.is_triton else 4):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        cases = [draw_options(rng) for _ in range(3 if target.is_triton else 10)]
        cap = rng.choice([0, 2**30])
        steps = 2 if target.is_triton else 3
        assert_follows(
            *run(target, cases, rng, steps=steps, lay_out=scrambled, max_workspace_bytes=cap), 1e-10
        )


@pytest.mark.parametrize("transposed", [False, True])
def test_sums_add_up_over_many_tiles(target, transposed):
    shape = (130, 264) if target.is_triton else (260, 1050)
    rules = [{"algorithm": "sinkhorn", "sinkhorn_threshold": 0.3}, RULES["adam ball"]]
    if target.is_triton and target.device == "cpu":
        rules = [rules[transposed]]
    cases = [(shape, rule | {"transposed": transposed, "ema_decay": 0.5}) for rule in rules]
    assert_follows(*run(target, cases, random.Random(0), torch.float32, steps=1), 1e-5)


@every_mode
def test_every_precision_mode(target, dtype, options):
    """The limits are those of the formats: 2⁻⁴ for 8-bit moments, and 2⁻⁸ of a weight for bfloat16."""
    if (
        target.is_triton
        and target.device == "cpu"
        and (dtype, options) not in [MODES["bf16+stochastic+int8"], MODES["bf16+remainder"]]
    ):
        pytest.skip("the interpreter is slow, and these two modes reach each kind of load and store")
    cases = [((2, 9, 24), rule | {"ema_decay": 0.5}) for rule in ONE_OF_EACH]
    optimizer, runs = run(target, cases, random.Random(0), dtype, steps=2, ns_dtype=torch.float32, **options)
    is_rounded = options.get("master_weights") == "stochastic" or options.get("state_dtype") == torch.int8
    assert_follows(optimizer, runs, 0.1 if is_rounded else 0.01 if options.get("state_dtype") else 1e-4)


def test_newton_schulz_in_float16_and_cautious_decay(target):
    cases = [((16, 40), RULES["normuon"] | {"nesterov": False}), ((40, 16), RULES["normuon ball"])]
    assert_follows(*run(target, cases, random.Random(0), torch.float32, 2, ns_dtype=torch.float16), 2e-2)
    if not target.is_triton:
        cautious = [((16, 40), RULES["normuon"] | {"cautious_weight_decay": True})]
        assert_follows(*run(target, cautious, random.Random(0)), 1e-10)


def test_deepseek_v4s_schedule():
    param = CPU.param(12, 30, dtype=torch.float64)
    formulas = Formulas(param, {"steps": [JORDAN] * 8 + [(2, -1.5, 0.5)] * 2}, LR)
    formulas.step(param.grad)
    Muon([param], LR, ns_coefficients="deepseek_v4", ns_steps=10).step()
    assert_close(param.detach(), formulas.weight)
    with pytest.raises(ValueError, match="Pass ns_steps=10"):
        Muon([param], ns_coefficients="deepseek_v4")


def test_zero_and_tiny_gradients_rows_and_columns_give_no_nan(target):
    params, optimizer = one_of_each(target)
    mask = torch.ones_like(params[0])
    mask[1], mask[:, 2], mask[:, 3] = 0, 0, 1e-37
    for factor in (0, mask * 1e-30, mask):
        before = params[1].detach().clone()
        for param in params:
            param.grad = factor * torch.randn_like(param)
        optimizer.step()
        values = [*params, *(value for entry in optimizer.state.values() for value in entry.values())]
        assert all(value.isfinite().all() for value in values)
        assert torch.equal(params[1][1], before[1])


def test_a_skipped_step_changes_nothing(target):
    params, optimizer = one_of_each(target, skip_nonfinite=True)
    optimizer.step()
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[0].grad[0, 0] = torch.nan
    optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@every_mode
def test_a_resume_and_a_copy_are_exact(dtype, options):
    (params, optimizer), (others, resumed) = (one_of_each(CPU, dtype, **options) for _ in range(2))
    optimizer.step()
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    copies, copied = copy.deepcopy((params, optimizer))
    for param, other, twin in zip(params, others, copies):
        other.data.copy_(param)
        twin.grad = param.grad.clone()
    for one in (optimizer, resumed, copied) * 2:
        one.step()
    for weights, one in ((others, resumed), (copies, copied)):
        assert_close(
            (weights, one.state_dict()["state"]), (params, optimizer.state_dict()["state"]), rtol=0, atol=0
        )


def test_the_state_has_one_value_for_each_line_of_the_long_side():
    tall, wide, stack = params = [CPU.param(*shape) for shape in ((9, 4), (4, 9), (3, 8, 5))]
    groups = [{"params": [tall, wide]}, {"params": [stack], "per_head": 2, "hyperball": True}]
    optimizer = Muon(groups, algorithm="normuon")
    shapes = [
        {k: tuple(v.shape) for k, v in optimizer.state[p].items() if v.shape not in (p.shape, ())}
        for p in params
    ]
    assert shapes == [
        {"row_exp_avg_sq": (9, 1)},
        {"column_exp_avg_sq": (1, 9)},
        {"column_exp_avg_sq": (3, 4, 5), "radius": (3, 4, 1)},
    ]
    assert "NorMuon per_head=2 hyperball" in describe(optimizer)


def test_a_radius_is_the_norm_that_the_first_step_finds_and_does_not_drift():
    param = CPU.param(32, 32, dtype=torch.bfloat16)
    optimizer = AdamW([param], 0.01, hyperball=True, master_weights="stochastic")
    assert optimizer.state[param]["radius"] == 0
    radius = param.data.mul_(3).double().norm()
    for _ in range(300):
        param.grad.normal_()
        optimizer.step()
    assert optimizer.state[param]["radius"].item() == pytest.approx(radius.item(), rel=1e-6)
    assert param.double().norm().item() == pytest.approx(radius.item(), rel=1e-3)


def test_a_run_of_muon_takes_them_up_only_with_keep_options():
    param = CPU.param(6, 4)
    plain = Muon([param])
    plain.step()
    assert plain.state[param].keys() == {"step", "momentum_buffer"}
    ball = Muon([param], hyperball=True)
    with pytest.warns(UserWarning, match="hyperball"):
        ball.load_state_dict(plain.state_dict())
    assert (ball.param_groups[0]["hyperball"], ball.param_groups[0]["weight_decay"]) == (False, 0.1)
    normuon = Muon([param], algorithm="normuon")
    with pytest.raises(ValueError, match="uses NorMuon, but the saved group did not"):
        normuon.load_state_dict(plain.state_dict())
    with pytest.warns(UserWarning, match="no row_exp_avg_sq"):
        normuon.load_state_dict(plain.state_dict(), keep_options=True)
    assert torch.equal(normuon.state[param]["momentum_buffer"], plain.state[param]["momentum_buffer"])
    normuon.step()
    assert normuon.state[param]["row_exp_avg_sq"].all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6, 4), {"per_head": 4}, "per_head=4 does not divide the 6 outputs"),
        ((6, 4), {"per_head": True}, "needs the model"),
        ((6, 4), {"per_head": 2, "split": 3}, "contradicts split=3"),
        ((6, 4), {"per_head": 2, "use_muon": False}, "has no effect with AdamW"),
        ((6, 4), {"algorithm": "sinkhorn", "hyperball": True}, "hyperball contradicts"),
        ((6, 4), {"algorithm": "sinkhorn", "sinkhorn_steps": 4}, "must be odd"),
        ((6, 4), {"algorithm": "sinkhorn", "weight_decay": 0.1}, "has no weight decay"),
        ((6, 4), {"hyperball": True, "weight_decay": 0.1}, "has no weight decay"),
        ((6, 4), {"ema_decay": 1}, "ema_decay must be at least 0 and below 1"),
        ((6,), {"algorithm": "sinkhorn"}, "Sinkhorn updates real matrices"),
        ((6,), {"algorithm": "adamw", "hyperball": True}, "Hyperball updates real matrices"),
    ],
)
def test_what_cannot_work_is_refused_by_name(shape, options, message):
    with pytest.raises(ValueError, match=f"weight.*{message}"):
        Muon([{"params": [("weight", CPU.param(*shape))], **options}])


def test_hyperball_refuses_a_matrix_of_zeros_before_any_change():
    params = {"first": CPU.param(4, 4), "experts": CPU.param(3, 4, 4)}
    params["experts"].data[1] = 0
    before, optimizer = copy.deepcopy(params), Muon(params.items(), hyperball=True)
    with pytest.raises(ValueError, match="experts: one of its matrices is all zeros"):
        optimizer.step()
    assert_close(params, before, rtol=0, atol=0)


def test_decay_stays_off_under_our_scheduler_and_is_refused_if_set_later():
    _, optimizer = one_of_each(CPU)
    OptimizerParamScheduler(optimizer, 0, LR, 0, 1, 9, "linear", 0.1, 0.1, 9, "constant").step()
    optimizer.step()
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0, 0, 0]
    optimizer.param_groups[2]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match=r"w2.*contradicts hyperball=True"):
        optimizer.step()


def test_an_option_of_an_algorithm_that_no_group_has_warns():
    with pytest.warns(UserWarning, match="normuon_beta2=0.9 is ignored"):
        Muon([CPU.param(4, 4)], normuon_beta2=0.9)
    with pytest.warns(UserWarning, match="Did you mean 'normuon'"):
        Muon([{"params": [CPU.param(4, 4)], "algorithm": "normoun"}])


@pytest.mark.filterwarnings("ignore:The loaded state has no")
@pytest.mark.parametrize("by_a_load", [False, True])
def test_state_is_never_stale_when_its_option_comes_back_or_its_matrices_change(by_a_load):
    param, off = CPU.param(8, 4), {"hyperball": False, "ema_decay": None}
    on = {"hyperball": True, "ema_decay": 0.9}
    optimizer = Muon([param], 0, 0, **on)
    optimizer.step()
    for options in (on | off, on, on | {"split": 2}, on | {"split": 2, "interleaved": True}):
        if by_a_load:
            saved, optimizer = optimizer.state_dict(), Muon([{"params": [param], **options}], 0, 0)
            optimizer.load_state_dict(saved, keep_options=True)
        optimizer.param_groups[0].update(options)
        before = param.data.mul_(2).clone()
        optimizer.step()
        assert_close(param.detach(), before)
        if options is on:
            assert_close(optimizer.state[param]["ema"], before)
        assert ("radius" in optimizer.state[param]) == options["hyperball"]


def test_a_users_own_key_of_the_same_name_is_left_alone():
    optimizer = AdamW([param := CPU.param(4)])
    optimizer.state[param]["ema"] = "mine"
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict(), keep_options=True)
    optimizer.step()
    assert optimizer.state[param]["ema"] == "mine"


@pytest.mark.parametrize("width", [24, 29, 1100])
def test_sinkhorn_on_whole_rows_follows_the_formulas(target, width):
    """Contiguous rows take one pass for a row's norm and the columns' next sums, aligned or not."""
    shape = (2, 131, width) if width < 100 else (5, width)
    rule = {"algorithm": "sinkhorn", "sinkhorn_steps": 5, "sinkhorn_threshold": 0.3}
    assert_follows(*run(target, [(shape, rule)], random.Random(0), torch.float32, steps=2), 1e-5)


@pytest.mark.parametrize("rule", [RULES["adam ball"] | {"amsgrad": True}, {"algorithm": "sinkhorn"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:The gradient of")
def test_a_pass_over_lines_leaves_the_specifications_moments_and_guards_them(target, rule, dtype):
    def stepped(backend):
        torch.manual_seed(0)
        sound, spoilt = params = [target.param(2, 9, 24, dtype=dtype) for _ in range(2)]
        optimizer = Muon([{"params": params, **rule}], backend=backend, track_norms=True)
        optimizer.step()
        before = copy.deepcopy((spoilt.detach(), optimizer.state[spoilt]))
        spoilt.grad[1, 3, 5] = torch.inf
        optimizer.step()
        assert torch.equal(spoilt, before[0])
        assert optimizer.skipped_steps == 1
        moments = [{k: v for k, v in optimizer.state[p].items() if v.shape == p.shape} for p in params]
        assert all(value[1, 3, 5] == before[1][key][1, 3, 5] for key, value in moments[1].items())
        gradient = next(iter(optimizer.norms().values())).gradient
        assert gradient == pytest.approx(sound.grad.double().norm().item())
        return moments

    assert_close(stepped(target.backend), stepped("eager"), rtol=0, atol=0)
