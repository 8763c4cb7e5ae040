"""Whole lives of an optimizer, with every step held to float64 and every buffer fenced."""

import contextlib
import math
import warnings

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import nn

from fused_optim import Muon
from tests.support import oracle, reference
from tests.support.fences import Fences, checked_accesses
from tests.support.modes import BF16, FP16, FP32, INT8
from tests.support.reference import NS_ERROR, exact
from tests.support.tensors import (
    Fenced,
    assert_identical,
    gradient_layouts,
    params_of,
    through_a_file,
    torch_seeds,
    writable_layouts,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* had a NaN")]

# Around a block of 32, a vector loop of 1,024 and a chunk of 8,192, and on and off a matrix's padding.
VECTORS = [(1030,), (33,), (1024,), (9250,), (), (0,), (3, 5, 7), (40, 30)]
MATRICES = [(16, 64), (6, 7), (34, 16), (2, 16, 80), (3, 6, 7), (80, 112)]

modes = st.fixed_dictionaries(
    {
        "master_weights": st.sampled_from([None, "float32", "remainder", "stochastic", "nearest"]),
        "state_dtype": st.sampled_from([None, FP32, BF16, INT8]),
    }
)
numbers = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.5, 0.03, 0.0]),
        "weight_decay": st.sampled_from([0.1, 0.0]),
        "maximize": st.booleans(),
        "cautious_weight_decay": st.booleans(),
        "betas": st.sampled_from([(0.9, 0.999), (0.5, 0.8), (0.0, 0.0)]),
        "momentum": st.sampled_from([0.95, 0.0]),
        "nesterov": st.booleans(),
    }
)
adamw_groups = st.fixed_dictionaries(
    {"use_muon": st.just(False), "amsgrad": st.booleans(), "eps": st.sampled_from([1e-8, 1e-2])}
)
muon_groups = st.fixed_dictionaries(
    {"use_muon": st.just(True), "ns_steps": st.sampled_from([1, 3, 5]), "split": st.sampled_from([None, 2])}
)
indices = st.integers(0, 99)


class Life(RuleBasedStateMachine):
    """`Muon` runs both rules, on the same kernels as `AdamW`."""

    def __init__(self, target):
        super().__init__()
        self.target, self.fences, self.laid_out = target, Fences(), []
        self.overwritten, self.skips = set(), 0
        self.exits = contextlib.ExitStack()
        if (target.backend, target.device) == ("triton", "cpu"):
            self.exits.enter_context(checked_accesses(self.fences))

    def teardown(self):
        self.exits.close()

    def lay_out(self, values, layout):
        with self.fences:
            self.laid_out.append(Fenced(values, layout, self.target.device))
        return self.laid_out[-1].tensor

    def pick(self, index):
        params = params_of(self.optimizer)
        return params[index % len(params)]

    def new_group(self, data):
        group = data.draw(adamw_groups | muon_groups) | data.draw(numbers) | {"params": []}
        for shape in data.draw(
            st.lists(st.sampled_from(MATRICES if group["use_muon"] else VECTORS), min_size=1, max_size=2)
        ):
            values = (0.1 * torch.randn(shape)).to(data.draw(st.sampled_from([self.narrow, FP32])))
            group["params"].append(nn.Parameter(self.lay_out(values, data.draw(writable_layouts))))
            group["params"][-1].grad_dtype = None  # any
        return group

    def build(self, groups, mode, settings):
        if self.narrow == FP16 and mode["master_weights"] == "remainder":
            mode = mode | {"master_weights": "float32"}
        self.optimizer = Muon(groups, **mode, **settings, backend=self.target.backend)

    def records(self):
        with self.fences:
            self.optimizer.state_dict()  # makes any state that is missing
        return oracle.records_of(self.optimizer)

    @initialize(
        seed=torch_seeds,
        data=st.data(),
        mode=modes,
        narrow=st.sampled_from([BF16, FP16]),
        max_grad_norm=st.sampled_from([None, 0.5, 1e9]),
        skip_nonfinite=st.sampled_from([None, True, False]),
        max_workspace_bytes=st.sampled_from([2**20, 0]),
    )
    def begin(self, seed, data, mode, narrow, **settings):
        self.narrow, self.settings = narrow, settings
        self.build([self.new_group(data)], mode, settings)

    def give_gradients(self, data):
        scale = data.draw(st.sampled_from([1.0, 1e-3, 1e3, 0.0]))
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                values = (scale * torch.randn(param.shape)).to(
                    data.draw(st.sampled_from([param.dtype, FP32]))
                )
                # A repeated row gives rank 1, where Newton-Schulz magnifies rounding without bound.
                layout = data.draw(writable_layouts if group["use_muon"] else gradient_layouts)
                param.grad = self.lay_out(values, layout) if data.draw(st.integers(0, 4)) < 4 else None

    def step_and_check(self, spoilt=None):
        optimizer, params = self.optimizer, params_of(self.optimizer)
        grads, before = [None if p.grad is None else exact(p.grad) for p in params], self.records()
        with self.fences:
            optimizer.step()
        after = self.records()
        assert_identical([None if p.grad is None else exact(p.grad) for p in params], grads)
        is_noticed = spoilt is not None and optimizer.skip_nonfinite is not False
        is_skipped = is_noticed and optimizer.grad_norm is not None
        self.skips += is_noticed
        assert optimizer.skipped_steps == self.skips
        if spoilt is None and optimizer.grad_norm is not None:
            norm = math.hypot(*(grad.norm() for grad in grads if grad is not None))
            assert optimizer.grad_norm.item() == pytest.approx(norm, rel=2e-7)

        clip = reference.clip_factor(grads, optimizer.max_grad_norm)
        groups = [group for group in optimizer.param_groups for _ in group["params"]]
        for param, group, grad, old, new in zip(params, groups, grads, before, after):
            if grad is None or is_skipped:
                assert_identical(new[:2], old[:2])
            elif param is spoilt and is_noticed:
                self.check_guarded(param, grad, old, new)
            elif param is spoilt:
                assert not new.weight.isfinite().all()  # never hidden
            elif spoilt is None or optimizer.max_grad_norm is None:
                self.check_update(param, group, grad * clip, old, new)

    def check_guarded(self, param, grad, old, new):
        assert all(values.isfinite().all() for values in (new.weight, *new.state.values()))
        is_bad = ~grad.isfinite()
        if param not in self.overwritten:
            assert_identical(new.master[is_bad], old.master[is_bad])
        for key in old.state.keys() - {"step", "master_param"}:
            allowed = oracle.spacing(new.state[key], INT8, key)[is_bad] if new.stored[key] == INT8 else 0
            oracle.assert_within(new.state[key][is_bad], old.state[key][is_bad], allowed, key)
        self.overwritten.discard(param)

    def check_update(self, param, group, grad, old, new):
        assert new.state["step"] == old.state["step"] + 1
        known = {"stochastic": self.optimizer.master_weights in (None, "stochastic"), "start_slack": 0}
        if param in self.overwritten and "master_param" in old.state:
            old = old._replace(state=old.state | {"master_param": old.weight})
            known["start_slack"] = oracle.spacing(old.weight, param.dtype) / 2
        self.overwritten.discard(param)
        if group["use_muon"]:
            oracle.check_muon(
                old, new, grad, group, **known, ns_error=NS_ERROR[self.target.kernels().matrix_dtype]
            )
        else:
            oracle.check_adamw(old, new, grad, group, **known)

    @rule(data=st.data(), count=st.integers(1, 2))
    def step(self, data, count):
        for _ in range(count):
            self.give_gradients(data)
            self.step_and_check()

    @rule(data=st.data(), index=indices, value=st.sampled_from([math.inf, -math.inf, math.nan]))
    def step_on_a_bad_gradient_and_roll_back(self, data, index, value):
        param = self.pick(index)
        if not param.numel():
            return
        self.give_gradients(data)
        values = torch.randn(param.shape).to(param.dtype)
        values.view(-1)[data.draw(st.sampled_from([-1, 0]))] = value
        param.grad = self.lay_out(values, "contiguous")
        self.records()
        saved = through_a_file(self.optimizer.state_dict())
        weights = [param.detach().clone() for param in params_of(self.optimizer)]
        self.step_and_check(spoilt=param)
        if self.optimizer.skip_nonfinite is False:
            for param, weight in zip(params_of(self.optimizer), weights):
                param.data.copy_(weight)
            with self.fences:
                self.optimizer.load_state_dict(saved)

    @rule(data=st.data())
    def add_a_group(self, data):
        if len(self.optimizer.param_groups) < 3:
            self.optimizer.add_param_group(self.new_group(data))
        self.step(data, 1)

    @rule(data=st.data(), index=indices, values=numbers)
    def change_options(self, data, index, values):
        groups = self.optimizer.param_groups
        groups[index % len(groups)].update(values)
        self.step(data, 1)

    @rule(data=st.data(), index=indices, layout=writable_layouts, overwrites=st.booleans())
    def replace_a_weight(self, data, index, layout, overwrites):
        param = self.pick(index)
        self.records()
        values = (0.1 * torch.randn(param.shape)).to(param.dtype) if overwrites else param.detach().cpu()
        param.data = self.lay_out(values, layout)
        if overwrites:
            self.overwritten.add(param)
        self.step(data, 1)

    @rule(data=st.data(), index=indices, layout=writable_layouts, restarts=st.booleans())
    def replace_state(self, data, index, layout, restarts):
        self.records()
        entry = self.optimizer.state[self.pick(index)]
        for key, value in entry.items():
            if value.is_floating_point() and key != "step":
                entry[key] = self.lay_out(value.cpu(), layout)
            else:
                with self.fences:
                    entry[key] = value.clone()
        if restarts:
            del self.optimizer.state[self.pick(index)]
        self.step(data, 1)

    @rule(data=st.data(), mode=st.none() | modes, repeats_options=st.booleans())
    def save_and_load(self, data, mode, repeats_options):
        before, old = self.records(), self.optimizer
        saved = through_a_file(old.state_dict())
        same = {"master_weights": old.master_weights, "state_dtype": old.state_dtype}
        groups = [{key: group[key] for key in ("params", "use_muon")} for group in old.param_groups]
        given = mode or (same if repeats_options else dict.fromkeys(same))
        self.build(groups, given, self.settings if repeats_options else {})
        with self.fences, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The checkpoint has master weights")
            self.optimizer.load_state_dict(saved)
        assert {name: getattr(self.optimizer, name) for name in self.settings} == self.settings
        for param, was, now in zip(params_of(old), before, self.records()):
            if mode is None:
                assert_identical(now[:2], was[:2])
            for key in was.state.keys() & now.state.keys() - (
                {"master_param"} if param in self.overwritten else set()
            ):
                allowed = (
                    0
                    if key in ("step", "master_param")
                    else oracle.spacing(was.state[key], now.stored[key], key)
                )
                oracle.assert_within(now.state[key], was.state[key], allowed, key)
        self.step(data, 1)

    @invariant()
    def nothing_strays(self):
        self.fences.assert_intact()
        for fenced in self.laid_out:
            fenced.assert_intact()


def test_lives(target):
    is_interpreted = (target.backend, target.device) == ("triton", "cpu")
    examples = max(1, settings().max_examples // (20 if is_interpreted else 1))
    run_state_machine_as_test(
        lambda: Life(target), settings=settings(max_examples=examples, stateful_step_count=8)
    )
