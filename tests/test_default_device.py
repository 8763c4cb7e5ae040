"""Models are often built under `torch.device("meta")`, and all that follows may be inside it too."""

import contextlib
import copy

import pytest
import torch

from fused_optim import (
    DynamicLossScaler,
    MultiOptimizer,
    MuP,
    OptimizerConfig,
    build_optimizer,
    clip_grad_norm_,
    describe,
)
from tests.support.models import mlp
from tests.support.modes import MODES
from tests.support.tensors import assert_identical


@pytest.mark.parametrize("mode", ["bf16+remainder", "bf16+stochastic+int8", "fp16+float32+int8"])
def test_the_default_device_changes_nothing(target, mode):
    def run(context):
        dtype, options = MODES[mode]
        model = mlp().to(target.device, dtype)
        with context:
            MuP().initialize(model)
            child = build_optimizer(
                model, optimizer_type="muon", max_grad_norm=1, backend=target.backend, **options
            )
            optimizer, scaler = MultiOptimizer(model, {"all": child}), DynamicLossScaler(4)
            scheduler = OptimizerConfig(total_training_steps=9).build_scheduler(optimizer)
            for _ in range(2):
                for param in model.parameters():
                    param.grad = scaler.scale(param.detach().sin())
                norm = clip_grad_norm_(model.parameters(), 9.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                for one in (optimizer, scaler, scheduler):
                    one.load_state_dict(copy.deepcopy(one.state_dict()))
            return describe(optimizer), (model.state_dict(), norm, optimizer.grad_norm, scaler.get_scale())

    (table, ours), (expected_table, expected) = run(torch.device("meta")), run(contextlib.nullcontext())
    assert table == expected_table
    assert_identical(ours, expected)
