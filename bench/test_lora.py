"""PoLoRA against AdamW and Muon, as each trains LoRA adapters of distilgpt2 on Python's source."""

import inspect
import statistics
import time

import pytest
import torch

from fused_optim import AdamW, Muon

MODEL, RANK, STEPS, SEEDS, BATCH = "distilbert/distilgpt2", 16, 40, 3, (2, 128)
GRIDS = {"adamw": (3e-4, 1e-3, 3e-3), "muon": (1e-3, 3e-3, 1e-2), "polora": (0.03, 0.1, 0.3)}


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


def adapted(name, lr, seed):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(model, config).eval()
    options = {"lr": lr, "weight_decay": 0, "max_grad_norm": 1.0}
    return model, AdamW(model, **options) if name == "adamw" else Muon(model, algorithm=name, **options)


def held_out_loss(windows, name, lr, seed):
    model, optimizer = adapted(name, lr, seed)
    order = torch.randperm(len(windows[0]), generator=torch.Generator().manual_seed(seed))
    for batch in windows[0][order].split(BATCH[0])[:STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.mean(model(batch, labels=batch).loss.item() for batch in windows[1].split(4))


@pytest.mark.sweep
def test_held_out_loss(report, windows):
    best = {}
    for name, grid in GRIDS.items():
        losses = {lr: [held_out_loss(windows, name, lr, seed) for seed in range(SEEDS)] for lr in grid}
        for lr, found in losses.items():
            spread = f"{min(found):.3f} to {max(found):.3f}"
            report(
                {"rule": name, "lr": f"{lr:g}", "mean loss": f"{statistics.mean(found):.3f}", "seeds": spread}
            )
        lr = min(grid, key=lambda lr, losses=losses: statistics.mean(losses[lr]))
        best[name] = statistics.mean(losses[lr]), lr in grid[1:-1]
    assert all(is_inside for _, is_inside in best.values()), best
    assert min(best, key=best.get) == "polora"


def test_share_of_a_training_step(report, windows):
    (model, optimizer), times = adapted("polora", 0.1, 0), []
    for batch in windows[0].split(BATCH[0])[:16]:
        start = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        middle = time.perf_counter()
        optimizer.step()
        times.append((time.perf_counter() - middle, time.perf_counter() - start))
        optimizer.zero_grad()
    own, whole = map(statistics.median, zip(*times[1:]))
    report(
        {
            "optimizer, ms": f"{1e3 * own:.1f}",
            "training step, ms": f"{1e3 * whole:.0f}",
            "share": f"{own / whole:.1%}",
        }
    )
    assert own <= 0.05 * whole
