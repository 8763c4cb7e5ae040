"""A step that runs out of memory has moved nothing, or cannot be tried again."""

import pytest
import torch

from fused_optim import MultiOptimizer, Muon
from tests.support.formulas import RULES
from tests.support.operations import Operations
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, snapshot


class RunsOut(Operations):
    """Fails the allocation with this number."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, *arguments, **keywords):
        before, result = self.allocated, super().__torch_dispatch__(*arguments, **keywords)
        self.left -= self.allocated > before
        if self.left < 0 and self.allocated > before:
            raise torch.OutOfMemoryError("out of memory")
        return result


def two_children(rule, **options):
    torch.manual_seed(0)
    model = torch.nn.ParameterList(CPU.param(*shape) for shape in [(4, 6), (9, 3), (2, 5, 5), (6, 4)])
    params = list(model)
    children = {"a": Muon([{"params": params[:3], **rule}], **options), "b": Muon(params[3:], **options)}
    optimizer = MultiOptimizer(model, children)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("rule", RULES)
def test_no_allocation_comes_after_the_first_change(rule):
    optimizer, unbroken = (two_children(RULES[rule], backend="cpu", max_grad_norm=1) for _ in "ab")
    with RunsOut(10**6) as counter:
        unbroken.step()
    before, last = snapshot(optimizer), 10**6 - counter.left - 1
    with pytest.raises(torch.OutOfMemoryError), RunsOut(last):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(unbroken))


def test_a_step_that_stopped_half_way_is_not_taken_again_until_a_load():
    optimizer = two_children(RULES["normuon"], backend="eager")  # which allocates as it goes
    with pytest.raises(torch.OutOfMemoryError), RunsOut(150):
        optimizer.step()
    before = snapshot(optimizer)
    for retry in (optimizer.step, optimizer.step, optimizer.step_in_backward().__enter__):
        with pytest.raises(RuntimeError, match="last step was partial: OutOfMemoryError"):
            retry()
    assert_identical(snapshot(optimizer), before)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
