"""`describe`'s memory, against what a step then allocates."""

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Lion, MultiOptimizer, Muon, describe
from fused_optim.diagnostics import memory
from tests.support.models import Moe, mlp, train


def foreseen(monkeypatch, *arguments):
    """Returns the bytes of weights, gradients, state and scratch, without their rounding to a unit."""
    with monkeypatch.context() as patch:
        patch.setattr(memory, "readable", str)
        total, *parts = (int(word) for word in describe(*arguments).splitlines()[0].split() if word.isdigit())
    assert total == sum(parts)
    return parts


def allocated(model, optimizer):
    for param in model.parameters():
        param.grad = torch.ones_like(param) if param.requires_grad else None
    optimizer.step()
    workspaces = [one.memory for runtime in optimizer._runtimes for one in runtime.planner.plan.devices]
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    grads = [param.grad for param in model.parameters() if param.requires_grad]
    return [sum(tensor.nbytes for tensor in some) for some in (model.parameters(), grads, state, workspaces)]


def frozen_moe():
    (model := Moe(width=18, tied=True)).layers[0].requires_grad_(False)
    return model


def adapters():
    pairs = ({"lora_A": torch.ones(3, 9), "lora_B": torch.ones(7, 3)} for _ in range(2))
    return nn.ModuleList(map(nn.ParameterDict, pairs))


def halves(model):
    return MultiOptimizer(model, {str(n): Muon(layer) for n, layer in enumerate(model)})


CASES = {
    "AdamW": (frozen_moe, AdamW),
    "Muon": (frozen_moe, Muon),
    "narrow": (lambda: Moe().bfloat16(), lambda m: Muon(m, state_dtype="int8", master_weights="remainder")),
    "small batches": (lambda: Moe(layers=5), lambda m: Muon(m, max_workspace_bytes=5000)),
    "NorMuon": (
        Moe,
        lambda m: Muon(m, algorithm="normuon", ema_decay=0.9, rules=[{"pattern": "mix.w", "split": 2}]),
    ),
    "a function": (Moe, lambda m: Muon(m, orthogonalize_fn=torch.sign)),
    "Lion on a ball": (Moe, lambda m: Lion(m, hyperball=True)),
    "PoLoRA": (adapters, lambda m: Muon(m, algorithm="polora")),
    "children": (lambda: Moe().layers, halves),
    "convolutions": (lambda: nn.Sequential(*(nn.Conv2d(6, 6, 3) for _ in range(4))).double(), Muon),
}


@pytest.mark.parametrize("case", CASES)
def test_the_memory_is_what_a_step_then_allocates(case, monkeypatch):
    make, build = CASES[case]
    optimizer = build(model := make())
    before = foreseen(monkeypatch, optimizer)
    assert not any(runtime.run.store.entries or runtime.planner.plan for runtime in optimizer._runtimes)
    assert before == allocated(model, optimizer) == foreseen(monkeypatch, optimizer)
    assert bool(before[-1]) == (case != "AdamW")
    if not torch.cuda.is_available():  # for which a meta model would be planned
        with torch.device("meta"):
            model = make()
        assert foreseen(monkeypatch, build(model)) == before


def test_a_model_that_is_too_large_to_make():
    model = nn.Linear(2**20, 2**18, bias=False, device="meta", dtype=torch.bfloat16)
    assert describe(AdamW(model, state_dtype="float32")).splitlines()[0] == (
        "memory: 3.00 TiB = weights 512.00 GiB + gradients 512.00 GiB + state 2.00 TiB + scratch 0 B"
    )
    assert list(map(memory.readable, (1023, 1536, 2**20 - 1))) == ["1023 B", "1.50 KiB", "1.00 MiB"]


def test_wider_gradients_count(monkeypatch):
    first, second = (nn.Parameter(torch.ones(8, dtype=torch.bfloat16)) for _ in range(2))
    first.grad_dtype, second.main_grad = torch.float32, torch.ones(8, dtype=torch.float64)
    assert foreseen(monkeypatch, AdamW([first, second]))[:2] == [32, 32 + 64]


def test_the_model_shows_frozen_weights_and_what_the_optimizer_lacks(monkeypatch):
    (model := mlp())[0].requires_grad_(False)
    optimizer = AdamW((name, param) for name, param in model.named_parameters() if param.requires_grad)
    assert "Pass the model" in describe(optimizer)
    assert foreseen(monkeypatch, optimizer, model)[:2] == [4 * (72 + 72 + 18), 4 * (72 + 18)]
    model[4] = nn.ModuleDict({"{0}\x1b": nn.Linear(8, 3)})
    assert describe(optimizer, model).splitlines()[1:3] == [
        r"Trainable, but not in this optimizer: 4.{0}\x1b.weight and 1 more.",
        "In this optimizer, but not in the model: 4.weight and 1 more.",
    ]
    assert "was replaced" not in describe(optimizer, model)
    model[4] = nn.Linear(8, 2)
    assert "was replaced after the optimizer was built" in describe(optimizer, model)


def test_what_cannot_be_counted_is_said():
    train(model := Moe(), optimizer := Muon(model), [0])
    optimizer.param_groups[0]["ns_steps"] = -1
    assert "Scratch is not counted, because a step would raise" in describe(optimizer)
    assert "only the state that it has allocated" in describe(torch.optim.AdamW(model.parameters()))
    assert "not initialised yet" in describe(AdamW(nn.LazyLinear(3).parameters()))
    with pytest.raises(TypeError, match="needs an optimizer or a Trainer, but got Moe"):
        describe(model)


@pytest.mark.e2e
def test_a_trainer_before_and_after_training(tmp_path):
    from tests.support.hugging_face import llama, trainer_of

    options, arguments = {"optimizer_type": "muon"}, {"max_steps": 2, "warmup_steps": 0}
    looked_at, plain = (trainer_of(llama(), tmp_path, options, **arguments) for _ in range(2))
    with pytest.raises(TypeError, match="pass the Trainer itself"):
        describe(looked_at.optimizer)
    before = describe(looked_at)
    assert "Muon" in before
    assert looked_at.optimizer is None
    for trainer in (looked_at, plain):
        trainer.train()
    torch.testing.assert_close(looked_at.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert describe(looked_at) == describe(looked_at.optimizer)
    assert describe(looked_at).splitlines()[0] == before.splitlines()[0]
