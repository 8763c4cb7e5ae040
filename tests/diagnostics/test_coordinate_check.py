import math
import sys

import pytest
import torch
from torch import nn

from fused_optim import coordinate_check

BATCHES = [torch.ones(3, 1)] * 2


def build(width, lr=1.0):
    """One SGD step on the sum of the outputs moves each weight by 3·lr, and so each output by 3·lr·width."""
    model = nn.Sequential(nn.Linear(1, width), nn.Dropout(0.0), nn.Linear(width, 1, bias=False))
    nn.init.zeros_(model[0].weight)
    nn.init.ones_(model[0].bias)
    model[0].requires_grad_(False)
    return model, torch.optim.SGD(model.parameters(), lr)


def run(build=build, batches=BATCHES, widths=(2, 8), **options):
    return coordinate_check(
        build, lambda model, batch: model(batch).sum(), batches, widths, steps=1, **options
    )


def test_it_measures_each_layer_that_moves_and_keeps_the_random_state():
    state = torch.get_rng_state()
    check = run(batches=iter(BATCHES))
    assert check.changes == {"2": pytest.approx([6, 24])}
    assert check.spread == pytest.approx(4)
    assert str(check).split() == ["layer", "2", "8", "spread", "2", "6", "24", "4.00"]
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_not_taken_for_a_change():
    def build_dropping(width):
        model, optimizer = build(width, lr=0.0)
        model[1].p = 0.5
        return model, optimizer

    with pytest.raises(ValueError, match="No layer's output changed"):
        run(build_dropping)


def test_a_run_that_diverges_cannot_pass():
    assert run(lambda width: build(width, lr=1.0 if width == 2 else 3e38)).spread == math.inf


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(1, 1)
        self.branch.weight.requires_grad_(False).zero_()

    def forward(self, x):
        return x + self.branch(x)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_sweep_of_depth_compares_the_last_block_and_no_layer_inside_the_blocks(is_flat):
    def build_deep(depth):
        """One step moves each bias by 3, and so the last block's output by 3·depth."""
        blocks, head = [Shift() for _ in range(depth)], nn.Linear(1, 1).requires_grad_(False)
        head.weight.fill_(1)
        model = nn.Sequential(*blocks, head) if is_flat else nn.Sequential(nn.Sequential(*blocks), head)
        return model, torch.optim.SGD(model.parameters(), 1.0)

    check, moved = run(build_deep, widths=None, depths=(8, 2)), pytest.approx([6, 24])
    assert check.changes == ({"model[-1]": moved} if is_flat else {"0[-1]": moved, "1": moved})
    assert (check.widths, check.depths) == ((), (2, 8))
    assert str(check).split()[:4] == ["layer", "2", "8", "spread"]


def test_the_plot(tmp_path, monkeypatch):
    check = run()
    figure = check.plot()
    figure.savefig(tmp_path / "check.png")
    assert list(figure.axes[0].lines[0].get_ydata()) == check.changes["2"]
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        check.plot()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": (4, 4)}, "two different widths"),
        ({"batches": BATCHES[:1]}, "needs 2 batches, but there are 1"),
        ({"depths": (2, 4)}, "depths contradicts widths"),
        ({"widths": None, "depths": (2, 2)}, "two different depths"),
        ({"widths": None, "depths": (2, 4)}, "a list of numbered blocks, .* whose length grows"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)
