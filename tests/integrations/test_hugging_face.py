import copy
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer

from fused_optim import AdamW, Muon, MuP, OptimizerParamScheduler, build_optimizer, use_in_trainer
from tests.support.hugging_face import assert_follows, killed_and_resumed, llama, outcome, trainer_of
from tests.support.models import Moe, by_name, mlp, train
from tests.support.tensors import assert_identical, snapshot, take_steps, through_a_file

pytestmark = pytest.mark.e2e

MUON = {"optimizer_type": "muon"}


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    with mock.patch.dict("os.environ"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "arguments", [{}, {"max_grad_norm": 0}, {"weight_decay": 0, "lr_scheduler_type": "linear"}], ids=str
)
def test_our_adamw_follows_torchs(tmp_path, arguments):
    arguments = {"max_grad_norm": 0.3} | arguments
    if not (arguments["max_grad_norm"] or hasattr(Trainer, "_get_grad_norm")):
        pytest.skip("This transformers logs no norm unless it clips.")
    theirs = outcome(trainer_of(llama(), tmp_path, **arguments))
    assert (theirs["grad_norm"] > 0.3).all()  # so clipping acts
    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", side_effect=AssertionError("clipped twice")):
        trainer = trainer_of(llama(), tmp_path, {}, **arguments)
        assert_follows(outcome(trainer), theirs)
    assert type(trainer.optimizer.optimizer) is AdamW


def test_muon_with_mup_and_rules_is_the_same_as_when_built_by_hand(tmp_path):
    options = MUON | {"mup": MuP(width=32, base_width=16), "rules": [{"pattern": "embed", "lr_scale": 3}]}
    trainer, by_hand = trainer_of(llama(32), tmp_path, options), trainer_of(llama(32), tmp_path)
    by_hand.optimizer = build_optimizer(
        by_hand.model, 0.01, (0.9, 0.95), 1e-6, 0.1, decay_vectors=False, **options
    )
    torch.testing.assert_close(outcome(trainer), outcome(by_hand), rtol=1e-4, atol=1e-4)  # Newton-Schulz's
    rules, lrs = by_name(trainer.optimizer, "use_muon"), by_name(trainer.optimizer, "initial_lr")
    assert rules["model.layers.0.mlp.up_proj.weight"]
    assert not rules["lm_head.weight"]
    assert (lrs["model.embed_tokens.weight"], lrs["lm_head.weight"]) == pytest.approx((0.03, 0.005))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, MUON),
        (torch.bfloat16, {"master_weights": "stochastic", "state_dtype": "int8"}),
        (torch.bfloat16, MUON | {"master_weights": "remainder"}),
    ],
    ids=str,
)
def test_a_killed_run_resumes_to_the_same_bits_in_bfloat16(tmp_path, dtype, options):
    def build(folder=tmp_path / "killed"):
        return trainer_of(llama().to(dtype), folder, options, bf16=True)

    assert_identical(killed_and_resumed(build), outcome(build(tmp_path / "unbroken")))


def test_a_run_that_began_with_torchs_adamw_goes_on_with_ours(tmp_path):
    theirs = outcome(trainer_of(llama(), tmp_path))
    ours = outcome(trainer_of(llama(), tmp_path, {}), resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_follows(ours, theirs)


def test_measuring_after_clipping_does_not_undo_the_clipping(tmp_path):
    trainer = trainer_of(llama(), tmp_path, {})
    optimizer, head = trainer.create_optimizer(), trainer.model.lm_head.weight
    head.grad = torch.ones_like(head)
    norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 0.5)
    trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), torch.inf)
    assert norm.isnan()  # which is what is logged of a step that a scaler skips
    optimizer.step()
    assert norm.item() == pytest.approx(512**0.5)
    assert optimizer.state[head]["exp_avg"].norm().item() == pytest.approx(0.1 * 0.5)


def test_a_subclass_that_clips_a_part_gets_that_at_once(tmp_path):
    trainer = trainer_of(llama(), tmp_path, {})
    trainer.create_optimizer()
    head = trainer.model.lm_head.weight
    head.grad = torch.ones_like(head)
    assert trainer.accelerator.clip_grad_norm_([head], 1.0).item() == pytest.approx(512**0.5)
    assert head.grad.norm().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "Set learning_rate in TrainingArguments"),
        ({"max_grad_norm": 1}, "Set max_grad_norm in TrainingArguments"),
        ({"use_distributed_optimizer": True}, "saves only rank 0's"),
    ],
)
def test_an_option_that_would_contradict_the_trainer_is_refused(tmp_path, options, message):
    trainer = trainer_of(llama(), tmp_path)
    with pytest.raises(ValueError, match=message):
        use_in_trainer(trainer, **options)
    assert trainer.optimizer_cls_and_kwargs is None


def test_a_trainer_takes_one_optimizer(tmp_path):
    with pytest.raises(ValueError, match="already been given an optimizer"):
        use_in_trainer(trainer_of(llama(), tmp_path, {}))
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        use_in_trainer(llama())


@pytest.mark.parametrize("optimizer_type", ["adamw", "muon"])
def test_accelerate_prepares_saves_and_loads_it(tmp_path, optimizer_type):
    def build(model):
        optimizer = build_optimizer(model, lr=0.05, optimizer_type=optimizer_type, max_grad_norm=0.5)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    model, optimizer, scheduler = build(Moe())
    train(model, optimizer, range(6), scheduler)

    for steps in (range(3), range(3, 6)):
        accelerator = Accelerator(cpu=True)
        prepared, wrapped, its_scheduler = accelerator.prepare(*build(Moe()))
        if steps.start:
            accelerator.load_state(tmp_path)
        train(prepared, wrapped, steps, its_scheduler)
        accelerator.save_state(tmp_path)
    assert_identical(copy.deepcopy(prepared.state_dict()), model.state_dict())
    assert_identical(wrapped.optimizer.grad_norm, optimizer.grad_norm)


def test_optim_args_are_options(tmp_path):
    trainer = trainer_of(llama(), tmp_path, {}, optim_args="optimizer_type=muon, state_dtype=int8")
    assert (type(optimizer := trainer.create_optimizer()), optimizer.state_dtype) == (Muon, torch.int8)
    with pytest.raises(ValueError, match="Did you mean 'state_dtype'"):
        trainer_of(llama(), tmp_path, {}, optim_args="state_type=int8")


@pytest.mark.parametrize("options", [{}, {"route": True}])
def test_muon_as_the_trainers_optimizer_class_is_routed(tmp_path, options):
    trainer = trainer_of(llama(), tmp_path, max_steps=2)
    trainer.optimizer_cls_and_kwargs = Muon, {"lr": 0.01, **options}
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert by_name(optimizer, "use_muon") == by_name(Muon(llama()), "use_muon")
    decays = by_name(optimizer, "weight_decay")
    assert (decays["model.norm.weight"], decays["lm_head.weight"]) == (0, 0.1)


def test_a_stock_checkpoint_without_decay_goes_on(tmp_path):
    def run(options, resume=None):
        trainer = trainer_of(llama(), tmp_path, options, weight_decay=0, save_steps=3)
        return outcome(trainer, resume_from_checkpoint=resume and str(tmp_path / resume))

    theirs = run(None)
    assert_follows(run({}, "checkpoint-3"), theirs)
    assert_follows(run({}, "checkpoint-6"), theirs)  # which ours has written since, in two groups


@pytest.mark.parametrize("use", ["save", "fill", "keep"])
def test_a_state_dict_that_accelerate_has_not_taken_is_whole(use):
    """Without device placement, the first state dict after `prepare` is the user's own."""
    trained, fresh = AdamW(mlp().parameters()), AdamW(mlp().parameters())
    take_steps(trained, [0])
    first = Accelerator(cpu=True).prepare(fresh, device_placement=[False]).state_dict()
    expected = AdamW(mlp().parameters()).state_dict()["state"]
    if use == "save":
        first = through_a_file(first)
    elif use == "fill":  # as dcp.load does
        expected = trained.state_dict()["state"]
        for index, entry in first["state"].items():
            for key, value in entry.items():
                value.copy_(expected[index][key])
    else:
        take_steps(fresh, [0])
    fresh.load_state_dict(first)
    assert_identical(fresh.state_dict()["state"], expected)


@pytest.mark.parametrize("way", ["use_in_trainer", "optimizer_cls_and_kwargs"])
def test_a_models_no_decay_mark_counts_beside_the_trainers_list(tmp_path, way):
    model = llama()
    marked, other = model.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.down_proj.weight
    marked._no_weight_decay = True
    for weight in (marked, other):
        weight.register_hook(torch.zeros_like)
    trainer = trainer_of(model, tmp_path, {} if way == "use_in_trainer" else None, max_steps=3)
    if way != "use_in_trainer":
        trainer.optimizer_cls_and_kwargs = Muon, {"lr": 0.01}
    before = marked.detach().clone(), other.detach().clone()
    trainer.train()
    assert (marked.equal(before[0]), other.equal(before[1])) == (True, False)


def test_settings_and_reads_pass_through_accelerates_wrappers():
    inner, expected = Muon(mlp()), Muon(mlp(), max_grad_norm=0.5, track_norms=True)
    schedule = OptimizerParamScheduler(inner, 1e-3, 1e-3, 0, 0, 9, "constant", 0.1, 0.1, 9, "constant")
    optimizer, scheduler = Accelerator(cpu=True).prepare(inner, schedule)
    optimizer.max_grad_norm, optimizer.track_norms, scheduler.max_lr = 0.5, True, 0.25
    for one in (optimizer, expected):
        take_steps(one, [0])
    scheduler.step()
    assert_identical(snapshot(inner), snapshot(expected))
    assert (optimizer.grad_norm, optimizer.skipped_steps) == (expected.grad_norm, 0)
    assert scheduler.get_last_lr() == [0.25, 0.25]
    with pytest.raises(AttributeError, match="master_weights cannot be set"):
        optimizer.master_weights = "float32"

    theirs = Accelerator(cpu=True).prepare(torch.optim.AdamW(mlp().parameters()))
    assert not hasattr(theirs, "max_grad_norm")
    theirs.max_grad_norm = 2
    assert (theirs.max_grad_norm, hasattr(theirs.optimizer, "max_grad_norm")) == (2, False)


def test_a_model_with_scaled_tied_logits_resumes(tmp_path):
    def trainer():
        model, mup = llama(), MuP(width=24, base_width=8)
        model.config.tie_word_embeddings = True
        model.tie_weights()
        mup.scale_tied_logits(model)
        return trainer_of(model, tmp_path, {"mup": mup}, save_strategy="steps", save_steps=2)

    (unbroken := trainer()).train()
    (resumed := trainer()).train(str(tmp_path / "checkpoint-2"))
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
