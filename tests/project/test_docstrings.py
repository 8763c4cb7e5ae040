"""Runs the examples in the public docstrings, and checks that everything a user calls has one."""

import doctest
import inspect
import os
import warnings

import pytest
from typing_extensions import is_typeddict

import fused_optim
from tests.support.ranks import Ranks

# A user gets instances of these classes from other calls, and does not construct them.
RESULT_TYPES = {"RuleOptimizer", "MegatronOptimizer", "CoordinateCheck", "Norms", "ParamNorms"}
MAIN_METHODS = """
step_in_backward load_state_dict grad_norm norms nonfinite_gradients offload averaged scale_weight_ qk_clip_
""".split()  # noqa: SIM905


def public_docstrings():
    """Returns the docstring of each public name, and of each public member that this package defines."""
    found = {}
    for name in fused_optim.__all__:
        value = getattr(fused_optim, name)
        if is_typeddict(value):
            continue
        found[name] = value.__doc__
        if inspect.isclass(value):
            # The members that all optimizers inherit are listed once, under FusedOptimizer.
            owners = value.__mro__ if value is fused_optim.FusedOptimizer else [value]
            ours = [owner for owner in owners if owner.__module__.startswith("fused_optim")]
            for member in sorted({key for owner in ours for key in vars(owner) if not key.startswith("_")}):
                found[f"{name}.{member}"] = getattr(value, member).__doc__
    return {name: inspect.cleandoc(doc or "") for name, doc in found.items()}


DOCSTRINGS = public_docstrings()
CALLED_BY_USERS = [name for name in fused_optim.__all__ if name in DOCSTRINGS and name not in RESULT_TYPES]


def run_example(name, folder):
    os.chdir(folder)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {"__name__": "example"}, name, None, 0)
    report = []
    with warnings.catch_warnings():
        if "with a warning" in DOCSTRINGS[name].partition("Examples:")[2]:  # any other example must give none
            warnings.simplefilter("ignore")
        result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted > 0
    assert result.failed == 0, "".join(report)


@pytest.fixture(scope="module")
def process():
    """The examples get their own process, because those for trainers change global state."""
    pool = Ranks(1)
    yield pool
    pool.stop()


@pytest.mark.parametrize("name", [name for name, doc in DOCSTRINGS.items() if ">>>" in doc])
@pytest.mark.e2e
def test_the_example_runs_as_pasted(process, name, tmp_path):
    process.run(run_example, name=name, folder=tmp_path)


@pytest.mark.parametrize("name", [*CALLED_BY_USERS, *(f"FusedOptimizer.{name}" for name in MAIN_METHODS)])
def test_what_a_user_calls_has_an_example(name):
    _, _, examples = DOCSTRINGS[name].partition("\n\nExamples:\n")
    assert ">>> " in examples


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Lion", "AdEMAMix", "build_optimizer"])
def test_options_that_are_added_at_import_come_before_the_example(name):
    doc = DOCSTRINGS[name]
    assert doc.index("\nArgs:") < doc.index("\n    max_grad_norm: ") < doc.index("\nExamples:")
