"""What the stacks that are built on Trainer need of it: their own groups, a way out, and their loggers."""

import inspect
import warnings
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from fused_optim import AdamW, Muon, build_optimizer, use_in_trainer
from fused_optim.integrations.accelerate import use_in_accelerate
from fused_optim.integrations.trainer_norms import log_norms
from tests.support.hugging_face import assert_follows, llama, outcome, trainer_of
from tests.support.models import Moe, by_name, train
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.e2e

MUON = {"optimizer_type": "muon"}
HEAD, MATRIX = "lm_head.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    with mock.patch.dict("os.environ"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def only_matrices():
    """As under LoRA, the Trainer's group without decay is empty."""
    model = llama()
    for param in model.parameters():
        param.requires_grad_(param.ndim > 1)
    return model


def halfway(folder):
    return {"resume_from_checkpoint": str(folder / "checkpoint-4")}


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("make", [llama, only_matrices])
def test_our_adamws_run_goes_on_under_torchs(tmp_path, make, decay):
    ours = outcome(trainer_of(make(), tmp_path, {}, weight_decay=decay))
    theirs = trainer_of(make(), tmp_path, weight_decay=decay)
    assert_follows(outcome(theirs, **halfway(tmp_path)), ours)
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW


@pytest.mark.parametrize(("make", "decay"), [(llama, 0), (only_matrices, 0.1)])
def test_a_checkpoint_with_one_group_goes_on(tmp_path, make, decay):
    """Those of release 0.2 have only `build_optimizer`'s groups."""
    old = trainer_of(make(), tmp_path, weight_decay=decay)
    old.optimizer = build_optimizer(old.model, 0.01, (0.9, 0.95), 1e-6, decay, decay_vectors=not decay)
    assert len(old.optimizer.param_groups) == 1
    expected = outcome(old)
    assert_follows(
        outcome(trainer_of(make(), tmp_path, {}, weight_decay=decay), **halfway(tmp_path)), expected
    )


def test_a_layer_that_is_unfrozen_later_joins_without_decay(tmp_path):
    trainer = trainer_of(only_matrices(), tmp_path, {})
    optimizer, norm = trainer.create_optimizer(), trainer.model.model.norm.weight
    norm.requires_grad_().grad = torch.ones_like(norm)
    optimizer.step()
    torch.testing.assert_close(norm.detach(), torch.full_like(norm, 0.99))


@pytest.mark.parametrize(("options", "decays"), [({}, False), ({"decay_vectors": True}, True)])
def test_decay_vectors_takes_the_place_of_the_trainers_list(tmp_path, options, decays):
    optimizer = trainer_of(llama(), tmp_path, options).create_optimizer()
    assert by_name(optimizer, "weight_decay")["model.norm.weight"] == 0.1 * decays


@pytest.mark.parametrize("first", [None, {}], ids=["torch's", "ours"])
def test_keep_options_resumes_at_a_new_lr(tmp_path, first):
    def halve(checkpoint):
        optimizer, schedule = (torch.load(checkpoint / name) for name in ("optimizer.pt", "scheduler.pt"))
        for group in optimizer["param_groups"]:
            group.update(lr=group["lr"] / 2, initial_lr=0.005)
        schedule.update({key: [lr / 2 for lr in schedule[key]] for key in ("base_lrs", "_last_lr")})
        torch.save(optimizer, checkpoint / "optimizer.pt")
        torch.save(schedule, checkpoint / "scheduler.pt")

    trainer_of(llama(), tmp_path, first).train()
    trainer = trainer_of(llama(), tmp_path / "ours", {"keep_options": True}, learning_rate=0.005)
    ours = outcome(trainer, **halfway(tmp_path))
    halve(tmp_path / "checkpoint-4")
    assert_follows(ours, outcome(trainer_of(llama(), tmp_path / "theirs"), **halfway(tmp_path)))


@pytest.mark.parametrize("first", [None, {}], ids=["torch's", "ours"])
@pytest.mark.parametrize("make", [llama, only_matrices])
def test_keep_options_resumes_an_adamw_run_with_muon(tmp_path, make, first):
    before = outcome(trainer_of(make(), tmp_path, first))
    trainer = trainer_of(make(), tmp_path / "muon", MUON, optim_args="keep_options=true")
    with pytest.warns(UserWarning, match="saved under another algorithm"):
        after = outcome(trainer, **halfway(tmp_path))
    torch.testing.assert_close(after["learning_rate"], before["learning_rate"])
    state, params = trainer.optimizer.state, dict(trainer.model.named_parameters())
    assert (state[params[HEAD]]["step"], state[params[MATRIX]]["step"]) == (8, 4)
    assert "momentum_buffer" in state[params[MATRIX]]


def test_keep_options_resumes_a_muon_run_with_fewer_groups(tmp_path):
    before = outcome(trainer_of(llama(), tmp_path, MUON))
    with pytest.warns(UserWarning, match="saved under another algorithm"):
        after = outcome(trainer_of(llama(), tmp_path, {"keep_options": True}), **halfway(tmp_path))
    torch.testing.assert_close(after["learning_rate"], before["learning_rate"])


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"learning_rate": 0.0}, {}),
        ({}, {"lr_scheduler_type": "constant"}),
        ({"max_steps": 4}, {}),
        ({}, {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.004}}),
    ],
)
def test_keep_options_takes_up_this_runs_schedule_at_the_first_step(tmp_path, before, now):
    trainer_of(llama(), tmp_path, {}, **before).train()
    unbroken = outcome(trainer_of(llama(), tmp_path / "unbroken", **now))["learning_rate"]
    trainer, used = trainer_of(llama(), tmp_path / "resumed", {"keep_options": True}, **now), []
    trainer.create_optimizer().register_step_pre_hook(lambda one, *_: used.append(one.param_groups[0]["lr"]))
    logged = outcome(trainer, **halfway(tmp_path))["learning_rate"]
    assert used == pytest.approx(list(map(float, unbroken[4:])))
    torch.testing.assert_close(logged[4:], unbroken[4:])


@pytest.mark.parametrize("first", [None, {}], ids=["torch's", "ours"])
@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_a_resume_names_the_decay_that_it_overwrites(tmp_path, first, decay):
    trainer_of(llama(), tmp_path, first).train()
    with pytest.warns(UserWarning, match=rf"weight_decay \({decay} becomes 0.1"):
        trainer_of(llama(), tmp_path, {}, weight_decay=decay).train(**halfway(tmp_path))


def test_a_tied_head_is_logged_by_either_name(tmp_path):
    model = llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    trainer = trainer_of(model, tmp_path, {}, max_steps=1, save_strategy="no")
    log_norms(trainer, "lm_head", ["weight_norm"])
    trainer.train()
    logged = [key for key in trainer.state.log_history[0] if key.startswith("weight_norm")]
    assert logged == ["weight_norm/model.embed_tokens.weight"]


def test_an_option_of_muons_is_named_in_a_run_without_muon(tmp_path):
    with pytest.warns(
        UserWarning, match="muon_momentum is an option of Muon, but this run trains with adamw"
    ):
        trainer_of(llama(), tmp_path, {}, optim_args="muon_momentum=0.9")


class OwnGroups(transformers.Trainer):
    """It makes its groups and asks for a class, as the stacks do for LoRA+."""

    def groups(self):
        head, rest = self.model.lm_head.weight, list(self.model.model.parameters())
        return [{"params": rest, "weight_decay": 0.1}, {"params": head, "lr": 0.03, "weight_decay": 0.0}]

    def create_optimizer(self, model=None):
        kind, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = kind(self.groups(), **keywords)
        return self.optimizer

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.resumed_from = checkpoint


def subclassed(kind, folder, options=None, **arguments):
    trainer = trainer_of(llama(), folder, **arguments)
    trainer.__class__ = kind
    if options is not None:
        use_in_trainer(trainer, **options)
    return trainer


def test_a_subclasss_groups_keep_their_meaning(tmp_path):
    stock = inspect.getattr_static(transformers.Trainer, "get_optimizer_cls_and_kwargs")
    trainer = subclassed(OwnGroups, tmp_path, {})
    ours = outcome(trainer)
    assert type(trainer.optimizer.optimizer) is AdamW
    assert by_name(trainer.optimizer, "initial_lr")[HEAD] == 0.03
    assert inspect.getattr_static(transformers.Trainer, "get_optimizer_cls_and_kwargs") is stock
    assert_follows(ours, outcome(subclassed(OwnGroups, tmp_path / "theirs")))
    assert_follows(ours, outcome(subclassed(OwnGroups, tmp_path), **halfway(tmp_path)))


def test_rules_come_before_a_subclasss_groups_and_scale_their_rates(tmp_path):
    rules = [{"pattern": "lm_head", "lr_scale": 2, "weight_decay": 0.3}, {"pattern": "up", "weight_decay": 0}]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rules")  # the user has not written the subclass's
        optimizer = subclassed(OwnGroups, tmp_path, MUON | {"rules": rules}).create_optimizer()
    rates, decays = by_name(optimizer, "lr"), by_name(optimizer, "weight_decay")
    assert (rates[HEAD], decays[HEAD], rates[MATRIX], decays[MATRIX]) == (0.06, 0.3, 0.01, 0)
    assert decays["model.norm.weight"] == 0.1


def test_a_subclass_may_train_more_than_the_model_and_less(tmp_path):
    extra = torch.nn.Parameter(torch.ones(3))

    class Others(OwnGroups):
        def groups(self):
            return [{"params": self.model.model.parameters()}, {"params": [extra], "lr": 0.5}]

    with pytest.warns(UserWarning, match="leaves out lm_head.weight"):
        optimizer = subclassed(Others, tmp_path, {}, weight_decay=0).create_optimizer()
    extra.grad = torch.ones(3)
    optimizer.step()
    torch.testing.assert_close(extra.detach(), torch.full((3,), 0.5))
    assert HEAD not in by_name(optimizer, "lr")


def test_a_subclasss_own_resume_runs_and_takes_keep_options(tmp_path):
    before = outcome(subclassed(OwnGroups, tmp_path))
    trainer = subclassed(OwnGroups, tmp_path, {"keep_options": True}, learning_rate=0.005)
    after = outcome(trainer, **halfway(tmp_path))
    assert trainer.resumed_from.endswith("checkpoint-4")
    torch.testing.assert_close(after["learning_rate"][4:], before["learning_rate"][4:] / 2)


def test_a_subclass_that_makes_another_optimizer_raises(tmp_path):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(ValueError, match="OwnOptimizer has made its own SGD"):
        subclassed(OwnOptimizer, tmp_path, {}).train()


@pytest.mark.parametrize(
    ("optim", "options", "dtype"),
    [
        ("adamw_torch_fused", {}, None),
        ("adamw_8bit", {}, torch.int8),
        ("adamw_bnb_8bit", MUON, torch.int8),
        ("adamw_torch_8bit", {}, torch.int8),
        ("adamw_8bit", {"state_dtype": "bfloat16"}, torch.bfloat16),
    ],
)
def test_optim_gives_the_states_width(tmp_path, optim, options, dtype):
    assert trainer_of(llama(), tmp_path, options, optim=optim).create_optimizer().state_dtype == dtype


@pytest.mark.parametrize(
    ("optim", "message", "dtype"),
    [
        ("paged_adamw_8bit", "asks for paging", torch.int8),
        ("paged_adamw_32bit", "asks for paging", torch.float32),
        ("adamw_torch_4bit", "asks for a different optimizer", None),
        ("galore_adamw_8bit", "asks for a different optimizer", None),
        ("lion_8bit", "asks for a different optimizer", None),
    ],
)
def test_what_optim_asks_for_in_vain_is_named(tmp_path, optim, message, dtype):
    with pytest.warns(UserWarning, match=message):
        assert trainer_of(llama(), tmp_path, {}, optim=optim).create_optimizer().state_dtype == dtype


@pytest.mark.parametrize(
    ("optim_args", "beta2", "betas"),
    [
        ("optimizer_type=lion", 0.999, (0.9, 0.99)),
        ("optimizer_type=lion", 0.98, (0.9, 0.98)),
        ("optimizer_type=muon,other_algorithm=lion", 0.999, (0.9, 0.99)),
        ("optimizer_type=ademamix", 0.999, (0.9, 0.999, 0.9999)),
    ],
)
def test_another_rule_has_its_own_betas_unless_the_trainers_are_set(tmp_path, optim_args, beta2, betas):
    def build():
        return trainer_of(llama(), tmp_path, {}, optim_args=optim_args, adam_beta2=beta2, adam_epsilon=1e-8)

    unbroken = outcome(trainer := build())
    (heads,) = (group for group in trainer.optimizer.param_groups if HEAD in group["param_names"])
    assert tuple(heads["betas"]) == betas
    assert_identical(outcome(build(), **halfway(tmp_path)), unbroken)


def test_a_rule_may_set_another_algorithms_options(tmp_path):
    rules = [{"pattern": "lm_head", "betas": (0.5, 0.6, 0.7), "alpha": 2}]
    trainer = trainer_of(
        llama(), tmp_path, {"optimizer_type": "ademamix", "rules": rules}, optim="ademamix_8bit"
    )
    optimizer = trainer.create_optimizer()
    assert (by_name(optimizer, "betas")[HEAD], by_name(optimizer, "alpha")[HEAD]) == ((0.5, 0.6, 0.7), 2)
    assert optimizer.state_dtype == torch.int8


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **_):
        self.seen.append(dict(logs))


def test_chosen_norms_reach_the_loggers_and_the_history(tmp_path):
    trainer, logger, expected = trainer_of(llama(), tmp_path, MUON, logging_steps=4), Logger(), []

    class ByHand(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            self.before = model.lm_head.weight.detach().clone()

        def on_optimizer_step(self, *_, model, **__):
            head = model.lm_head.weight
            norms = {"gradient_norm": head.grad.norm(), "update_norm": (head - self.before).norm()}
            expected.append(
                {f"{kind}/{HEAD}": pytest.approx(n.item(), rel=1e-5) for kind, n in norms.items()}
            )

    for callback in (logger, ByHand()):
        trainer.add_callback(callback)
    log_norms(trainer, "lm_head", ["gradient_norm", "update_norm"])
    trainer.train()
    for logs in (logger.seen, trainer.state.log_history):
        logged = [{key: value for key, value in entry.items() if "/" in key} for entry in logs]
        assert logged == [expected[3], expected[7], {}]


def test_norms_that_cannot_be_logged_raise_before_the_first_step(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'update_ratio'"):
        log_norms(trainer_of(llama(), tmp_path, {}), kinds="update_ration")
    for options, pattern, message in (({}, "lm_haed", "matches no"), (None, ".", "Call use_in_trainer")):
        log_norms(trainer := trainer_of(llama(), tmp_path, options), pattern)
        with pytest.raises((TypeError, ValueError), match=message):
            trainer.train()
        assert trainer.state.global_step == 0


def test_use_in_accelerate_alone_is_build_optimizer():
    options = MUON | {"lr": 0.05, "max_grad_norm": 0.5}
    accelerator, model, expected = Accelerator(cpu=True), Moe(), Moe()
    model, optimizer = accelerator.prepare(model, use_in_accelerate(accelerator, model, **options))
    train(model, optimizer, range(3))
    train(expected, build_optimizer(expected, **options), range(3))
    assert type(optimizer.optimizer) is Muon
    assert_identical(model.state_dict(), expected.state_dict())
    with pytest.raises(TypeError, match="must be an Accelerator"):
        use_in_accelerate(model, accelerator)
