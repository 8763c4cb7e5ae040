"""A run's life around the step: saves, loads, freezing, added groups, copies and edits.

The plain model beside it is a dict by parameter name, stepped by the float64 formulas.
"""

import copy
import pickle
import tempfile
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from fused_optim import Muon, build_optimizer, load_checkpoint
from tests.support import reference
from tests.support.interrupts import interrupted_at
from tests.support.tensors import through_a_file, torch_seeds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
]

LR, DECAY = 0.05, 0.1
LAYERS = ("embed", "a", "b", "up", "head")
ON_MUON = {"a.weight": {}, "b.weight": {}, "up.weight": {"batch_dims": 0, "transposed": True}}
RULES = [{"pattern": r"^b\.|embed", "lr_scale": 2}]
layers = st.sampled_from(LAYERS)


def new_model(frozen):
    torch.manual_seed(0)
    modules = (
        nn.Embedding(5, 6),
        nn.Linear(6, 6),
        nn.Linear(6, 6),
        nn.ConvTranspose1d(6, 6, 2),
        nn.Linear(6, 3),
    )
    model = nn.ModuleDict(zip(LAYERS, modules)).double()
    model["up"].weight._no_weight_decay = model["a"].bias._no_weight_decay = True
    for name in frozen:
        model[name].requires_grad_(False)
    return model


def blank():
    return {"step": 0, "exp_avg": 0, "exp_avg_sq": 0, "momentum_buffer": 0}


class Run(RuleBasedStateMachine):
    """`options` has each parameter's own, once it is in the optimizer."""

    @initialize(frozen=st.sets(st.sampled_from(["b", "up", "head"])), has_rules=st.booleans())
    def begin(self, frozen, has_rules):
        self.frozen_at_first, self.has_rules, self.checkpoints = frozen, has_rules, []
        self.start_a_process()
        self.weights = {name: param.detach().clone() for name, param in self.model.named_parameters()}

    def start_a_process(self):
        self.model = model = new_model(self.frozen_at_first)
        if self.has_rules:
            self.optimizer = build_optimizer(
                model, LR, weight_decay=DECAY, optimizer_type="muon", rules=RULES
            )
        else:
            self.optimizer = Muon(model, LR, DECAY)
        self.state, self.options, self.added = {}, {}, set()
        self.join(self.trainable())

    def trainable(self):
        return [name for name, param in self.model.named_parameters() if param.requires_grad]

    def scale(self, name):
        return 2 if self.has_rules and name.startswith(("b.", "embed")) else 1

    def join(self, names, lr=None):
        """A late parameter takes up what has been done to the lr of all."""
        for name in names:
            if lr or name not in self.options:
                now = self.options["a.weight"]["lr"] if "a.weight" in self.options else LR
                self.options[name] = {"lr": (lr or now) * self.scale(name)}

    @rule(seed=torch_seeds, idle=st.sets(layers, max_size=2))
    def step(self, seed, idle):
        self.join(self.trainable())
        for name in self.trainable():
            if name.partition(".")[0] not in idle:
                param = self.model.get_parameter(name)
                param.grad = torch.randn_like(param)
                self.step_plainly(name, param.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert all(param.grad is None for param in self.model.parameters())

    def step_plainly(self, name, grad):
        weight, state, lr = self.weights[name], self.state.get(name, blank()), self.options[name]["lr"]
        decay = 0 if name in ("up.weight", "a.bias") else DECAY
        if name in ON_MUON:
            momentum = 0.95 * state["momentum_buffer"] + 0.05 * grad
            update = reference.muon_update(
                0.95 * momentum + 0.05 * grad, adjust_lr_fn="match_rms_adamw", **ON_MUON[name]
            )
            stepped = (1 - lr * decay) * weight - lr * update, {"momentum_buffer": momentum}
        else:
            stepped = reference.adamw(
                weight, grad, state, lr=lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=decay
            )
        self.weights[name], self.state[name] = stepped

    @rule(layer=layers, trains=st.booleans())
    def freeze_or_unfreeze(self, layer, trains):
        self.model[layer].requires_grad_(trains)

    @rule(layer=layers, lr=st.sampled_from([0.01, 0.2]))
    def add_a_group(self, layer, lr):
        names = [f"{layer}.{name}" for name, _ in self.model[layer].named_parameters()]
        group = {"params": list(self.model[layer].parameters()), "lr": lr}
        if layer not in self.frozen_at_first or layer in self.added:
            with pytest.raises(ValueError, match="already listed"):
                self.optimizer.add_param_group(group)
            return
        self.model[layer].requires_grad_(True)
        self.optimizer.add_param_group(group)
        self.added.add(layer)
        self.join(names, lr)

    @rule(factor=st.sampled_from([0.5, 3.0]))
    def scale_every_lr(self, factor):
        for options in (*self.optimizer.param_groups, *self.options.values()):
            options["lr"] *= factor

    @rule(layer=layers)
    def restart_a_weight(self, layer):
        self.join(self.trainable())
        self.optimizer.state.pop(self.model[layer].weight, None)
        self.state.pop(f"{layer}.weight", None)

    @rule(by_pickle=st.booleans())
    def go_on_with_a_copy(self, by_pickle):
        pair = self.model, self.optimizer
        self.model, self.optimizer = pickle.loads(pickle.dumps(pair)) if by_pickle else copy.deepcopy(pair)

    @rule()
    def save(self):
        self.join(self.trainable())
        plain = copy.deepcopy((self.state, self.options, self.added))
        self.checkpoints.append((through_a_file(self.optimizer.state_dict()), plain))

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data(), is_fresh=st.booleans(), is_distributed=st.booleans())
    def load(self, data, is_fresh, is_distributed):
        state_dict, plain = data.draw(st.sampled_from(self.checkpoints))
        if is_fresh or self.added != plain[2]:
            self.start_a_process()
            self.model.load_state_dict(self.weights)
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.filterwarnings("ignore", "The checkpoint overwrites this optimizer's lr")
            if is_distributed:
                dcp.save({"optimizer": state_dict}, checkpoint_id=folder)
                load_checkpoint(self.optimizer, folder)
            else:
                self.optimizer.load_state_dict(state_dict)
        self.state, self.options, self.added = copy.deepcopy(plain)

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data())
    def load_the_state_alone(self, data):
        state_dict, (state, options, _) = data.draw(st.sampled_from(self.checkpoints))
        if all(name in options for name in self.options if name.partition(".")[0] in self.added):
            self.optimizer.load_state_dict(state_dict, keep_options=True)
            self.join(options)
            self.state = copy.deepcopy(state)

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data(), call=st.none() | st.integers(1, 200))
    def fail_to_load(self, data, call):
        state_dict = copy.deepcopy(data.draw(st.sampled_from(self.checkpoints))[0])
        if call is None:
            entry = [entry for entry in state_dict["state"].values() if entry][-1]
            entry.update(dict.fromkeys(entry.keys() - {"step"}, torch.ones(1, 1)))
        with pytest.raises((KeyboardInterrupt, ValueError)), interrupted_at(call):
            self.optimizer.load_state_dict(state_dict)

    @invariant()
    def the_weights_are_the_plain_models(self):
        torch.testing.assert_close(dict(self.model.state_dict()), self.weights, rtol=0, atol=1e-9)

    def teardown(self):
        """Any difference in state or options shows in a last step of everything."""
        if hasattr(self, "model"):
            self.model.requires_grad_(True)
            self.step(0, ())
            self.the_weights_are_the_plain_models()


@pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:.* but its parameters are frozen now")
def test_runs():
    run_state_machine_as_test(Run, settings=settings(stateful_step_count=20))
