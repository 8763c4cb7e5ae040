"""A parameter's name is text, wherever it is shown."""

import io

import pytest
import torch
from torch import nn

from fused_optim import AdamW, MultiOptimizer, Muon, describe, plot_norms
from fused_optim.diagnostics.coordinate_check import CoordinateCheck
from tests.support.targets import CPU

HOSTILE, SHOWN = "a\x1b[2J\x9b\r\u202eb", r"a\x1b[2J\x9b\r\u202eb"


def stepped(*names):
    optimizer = AdamW([(name, CPU.param(3)) for name in names], track_norms=True)
    optimizer.step()
    return optimizer


@pytest.mark.slow
def test_legends_show_names_as_they_are():
    names = ["_orig_mod.weight", r"$\no{such$", HOSTILE]
    norms = plot_norms([stepped(*names).norms()])
    check = CoordinateCheck((1, 2), {name: [1, 2] for name in names}).plot()
    for figure, legend in [(norms, norms.legends[0]), (check, check.axes[0].get_legend())]:
        assert [text.get_text() for text in legend.get_texts()] == [*names[:2], SHOWN]
        figure.savefig(io.BytesIO(), dpi=10)


def test_tables_spell_out_control_characters():
    optimizer = stepped(HOSTILE + "\n")
    assert list(optimizer.norms()) == [HOSTILE + "\n"]
    for table in (describe(optimizer), optimizer.norms(), CoordinateCheck((1, 2), {HOSTILE + "\n": [1, 2]})):
        assert SHOWN + r"\n" in str(table)


def test_warnings_and_errors_spell_out_control_characters():
    optimizer = stepped(HOSTILE)
    (param,) = optimizer.param_groups[0]["params"]
    param.grad[0] = torch.nan
    with pytest.warns(UserWarning, match="had a NaN") as warned:
        optimizer.step()
    optimizer.state[param]["exp_avg"] = torch.zeros(1)
    with pytest.raises(RuntimeError) as in_a_step:
        optimizer.step()
    with pytest.raises(ValueError, match="real matrices") as in_building:
        Muon([(HOSTILE, param)])
    assert all(SHOWN in str(one) for one in (warned[0].message, in_a_step.value, in_building.value))


def test_describe_joins_only_numbers_that_it_can_write_back():
    names = ["a.007", "a.٣", "a.", "a.1", "b." + "9" * 5000]
    assert [line.split()[-1] for line in describe(stepped(*names)).splitlines()[-6:-1]] == names


def test_no_name_hides_another_parameters_norms():
    assert list(stepped("w", "w", "w#2").norms()) == ["w", "w#2", "w#2#2"]
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(2)))
    children = {str(n): AdamW(layer.named_parameters(), track_norms=True) for n, layer in enumerate(model)}
    model(torch.ones(2)).sum().backward()
    (optimizer := MultiOptimizer(model, children)).step()
    found = [own.gradient for own in optimizer.norms().values()]
    assert found == pytest.approx([param.grad.norm().item() for param in model.parameters()])
