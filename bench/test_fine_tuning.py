"""Each optimizer's best learning rate as it fine-tunes distilgpt2 on Python, in full and with LoRA."""

import functools
import inspect
import statistics
import time

import pytest
import torch

from bench.sweep import tune
from fused_optim import AdamW, Muon

MODEL, RANK, STEPS, BATCH = "distilbert/distilgpt2", 16, 40, (2, 128)
OPTIMIZERS = {"AdamW": AdamW, "Muon": Muon, "PoLoRA": functools.partial(Muon, algorithm="polora")}
FULL_STARTS, LORA_STARTS = {"AdamW": 1e-4, "Muon": 3e-4}, {"AdamW": 1e-3, "Muon": 3e-3, "PoLoRA": 0.1}


@pytest.fixture(scope="module")
def windows():
    """Returns those to train on, and some of other modules to measure on."""
    import transformers

    def cut(*names):
        text = "".join(inspect.getsource(__import__(name)) for name in names)
        tokens = torch.tensor(tokenizer(" ".join(text.split(" " * 4)), verbose=False)["input_ids"])
        return tokens.unfold(0, BATCH[1], BATCH[1])

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    held_out = cut("tarfile", "smtplib")
    return cut("argparse", "inspect", "pathlib", "zipfile"), held_out[:: len(held_out) // 16][:16]


def set_up(name, has_adapters, seed, lr):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(seed)
    if has_adapters:
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    return model.eval(), OPTIMIZERS[name](model, lr=lr, weight_decay=0, max_grad_norm=1.0)


@torch.no_grad()
def loss_on(model, windows):
    return statistics.mean(model(batch, labels=batch).loss.item() for batch in windows.split(4))


def held_out_loss(windows, name, has_adapters, seed, lr):
    model, optimizer = set_up(name, has_adapters, seed, lr)
    order = torch.randperm(len(windows[0]), generator=torch.Generator().manual_seed(seed))
    for batch in windows[0][order].split(BATCH[0])[:STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss_on(model, windows[1])


@pytest.mark.sweep
@pytest.mark.parametrize("name", FULL_STARTS)
def test_full_fine_tune(report, windows, name):
    tuned = tune(functools.partial(held_out_loss, windows, name, False), FULL_STARTS[name], factor=3)
    report("full fine-tune", name, tuned.figures)
    untrained, _ = set_up(name, False, 0, 0)
    assert max(tuned.losses) < loss_on(untrained, windows[1])


@pytest.mark.sweep
def test_lora(report, windows):
    losses = {}
    for name, start in LORA_STARTS.items():
        tuned = tune(functools.partial(held_out_loss, windows, name, True), start, factor=3)
        report("lora", name, tuned.figures)
        losses[name] = tuned.mean
    assert min(losses, key=losses.get) == "PoLoRA"


def test_share_of_a_training_step(report, windows):
    (model, optimizer), times = set_up("PoLoRA", True, 0, 0.1), []
    for batch in windows[0].split(BATCH[0])[:16]:
        start = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        middle = time.perf_counter()
        optimizer.step()
        times.append((time.perf_counter() - middle, time.perf_counter() - start))
        optimizer.zero_grad()
    own, whole = map(statistics.median, zip(*times[1:]))
    report(
        "polora",
        "PoLoRA",
        {
            "`step()`, ms": f"{1e3 * own:.1f}",
            "training step, ms": f"{1e3 * whole:.0f}",
            "share": f"{own / whole:.1%}",
        },
    )
    assert own <= 0.05 * whole
