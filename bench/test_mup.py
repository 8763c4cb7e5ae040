"""Does μP do its job? The demo's GPT, with heads of size 32, on the demo's text."""

import functools
import math

import pytest
import torch
from matplotlib.figure import Figure

from bench.sweep import sweep
from fused_optim import MuP, OptimizerConfig, build_optimizer, coordinate_check
from fused_optim.demo.model import GPT
from fused_optim.demo.text import load_text, sample_windows

pytestmark = pytest.mark.sweep

CONTEXT, BATCH, BASE_WIDTH = 64, 16, 64
FORMS = ("standard", "spectral", "base-width")
RULES = {"adamw": "AdamW", "muon": "Muon"}

DEPTHS, BRANCHES = (2, 4, 8, 16), ("attention_out", "mlp")
BEST_POWERS = {"adamw": -9, "muon": -5}  # log₂ of the lr that the sweep finds best at the base width

SWEEP_WIDTHS, SWEEP_STEPS = (64, 128, 256), 300
# Powers of 2. The spectral form's lr is on another scale, since AdamW's matrices divide it by their fan-in.
CHECKED_POWERS = {"adamw": (-10, -4, -10), "muon": (-9, -7, -9)}  # for each form
SWEEP_STARTS = {"adamw": (-9, -2, -8), "muon": (-6, -5, -5)}


def make_model(form, width, device):
    """The standard form starts as the base-width one does at the base width, with a std of 0.02."""
    model = GPT(CONTEXT, width, layers=2, heads=width // 32)
    mup = MuP() if form == "spectral" else MuP(width=width, base_width=BASE_WIDTH)
    (MuP(width=width, base_width=width) if form == "standard" else mup).initialize(model)
    return model.to(device), None if form == "standard" else mup


def batches(text, count, seed, device):
    generator = torch.Generator().manual_seed(seed)
    return [sample_windows(text, BATCH, CONTEXT + 1, generator).to(device) for _ in range(count)]


def row_of_panels(keys):
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    return figure, dict(zip(keys, figure.subplots(1, len(keys), sharey=True)))


@pytest.mark.parametrize("rule", RULES)
def test_coordinate_check(rule, device, report, save_plot):
    figure, panels = row_of_panels(FORMS)
    data, spreads = batches(load_text()[0], 5, 0, device), {}
    for form, power in zip(FORMS, CHECKED_POWERS[rule]):

        def build(width, form=form, lr=2.0**power):
            model, mup = make_model(form, width, device)
            return model, build_optimizer(model, lr, optimizer_type=rule, mup=mup)

        check = coordinate_check(build, lambda model, batch: model(batch), data)
        check.plot(panels[form])
        panels[form].set_title(f"{RULES[rule]}, {form}")
        spreads[form] = check.spread
    save_plot(figure, f"coordinate_check_{rule}")
    report("spread in width", RULES[rule], {form: f"{spread:.2f}" for form, spread in spreads.items()})
    assert spreads["standard"] > 2
    assert max(spreads["spectral"], spreads["base-width"]) <= 2


def llama(depth):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": BASE_WIDTH, "intermediate_size": 4 * BASE_WIDTH, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=256, num_hidden_layers=depth))


# Each has its constructor, its branches and its loss.
DEEP_MODELS = {
    "GPT": (lambda depth: GPT(CONTEXT, BASE_WIDTH, depth, heads=2), BRANCHES, GPT.__call__),
    "Llama": (llama, None, lambda model, batch: model(batch, labels=batch).loss),
}


def depth_check(name, rule, power, data, device, *, is_scaled=True, depths=DEPTHS):
    make, branches, loss = DEEP_MODELS[name]

    def build(depth):
        model, mup = make(depth), MuP(depth=depth, base_depth=DEPTHS[0] if is_scaled else depth)
        mup.initialize(model)
        mup.scale_residuals(model, branches=branches)
        return model.to(device), build_optimizer(model, 2.0**power, optimizer_type=rule, mup=mup)

    return coordinate_check(build, loss, data, depths=depths)


@pytest.mark.parametrize("rule", RULES)
def test_depth_check(rule, device, report, save_plot):
    data, spreads = batches(load_text()[0], 5, 0, device), {}
    cases = [(name, is_scaled) for name in DEEP_MODELS for is_scaled in (False, True)]
    figure, panels = row_of_panels(cases)
    for (name, is_scaled), axes in panels.items():
        check = depth_check(name, rule, BEST_POWERS[rule], data, device, is_scaled=is_scaled)
        check.plot(axes)
        form = "scaled" if is_scaled else "unscaled"
        axes.set_title(f"{RULES[rule]}, {name}, {form}")
        report("spread in depth", RULES[rule], {f"{name}, {form}": f"{check.spread:.2f}"})
        spreads[name, is_scaled] = check.spread
    save_plot(figure, f"depth_check_{rule}")
    for name in DEEP_MODELS:
        assert spreads[name, True] < 1.6
        assert spreads[name, False] > 2


def test_depth_check_levels_off_at_a_small_muon_lr(device, report):
    """Far below the best lr the shallowest models move more, but a wrong rule would go on drifting."""
    data = batches(load_text()[0], 5, 0, device)
    shallow, deep = (depth_check("GPT", "muon", -9, data, device, depths=one) for one in [(2, 16), (16, 64)])
    figures = {"2 to 16 layers": f"{shallow.spread:.2f}", "16 to 64 layers": f"{deep.spread:.2f}"}
    report("spread at a small lr", "Muon at an lr of 2⁻⁹, GPT, scaled", figures)
    assert deep.spread < 1.6


def held_out_loss(rule, form, width, training, held_out, device, lr):
    torch.manual_seed(0)
    model, mup = make_model(form, width, device)
    config = OptimizerConfig(
        optimizer=rule,
        lr=lr,
        betas=(0.9, 0.95),
        mup=mup,
        total_training_steps=SWEEP_STEPS,
        lr_warmup_steps_ratio=0.1,
    )
    optimizer = config.build_optimizer(model)
    scheduler = config.build_scheduler(optimizer)
    for batch in training:
        model(batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return sum(model(batch).item() for batch in held_out) / len(held_out)


@pytest.mark.parametrize("rule", RULES)
def test_lr_sweep(rule, device, report, save_plot):
    training, held_out = load_text()
    data = batches(training, SWEEP_STEPS, 1, device), batches(held_out, 32, 2, device)
    (figure, panels), best = row_of_panels(FORMS), {form: [] for form in FORMS}
    for (form, axes), start in zip(panels.items(), SWEEP_STARTS[rule]):
        for width in SWEEP_WIDTHS:
            loss_at = functools.partial(held_out_loss, rule, form, width, *data, device)
            by_rate = sweep(loss_at, 2.0**start, factor=2, reach=2 if width < SWEEP_WIDTHS[-1] else 1)
            losses = {round(math.log2(lr)): loss for lr, loss in by_rate.items()}
            power = min(losses, key=losses.get)
            best[form].append(power)
            axes.plot(list(losses), list(losses.values()), marker=".", label=f"width {width}")
            axes.plot(power, losses[power], "k*")
            report("transfer", f"{RULES[rule]}, {form}", {f"width {width}": f"{power} ({losses[power]:.3f})"})
        axes.set(title=f"{RULES[rule]}, {form}", xlabel="log₂ lr", ylabel="held-out loss, nats a byte")
        axes.legend()
    save_plot(figure, f"lr_sweep_{rule}")
    for form in ("spectral", "base-width"):
        assert max(best[form]) - min(best[form]) <= 1, form
