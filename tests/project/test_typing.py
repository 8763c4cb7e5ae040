"""What a user's type checker sees."""

import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import fused_optim

ROOT = Path(__file__).parents[2]
# Each is right as it stands, and wrong with the text in brackets doubled.
CALLS = """
AdamW(model, max_grad_nor[m]=1.0, rules=[], decay_vectors=False)
AdamW(model.parameters(), master_weights="remainde[r]")
AdamW(model, state_dtype="int[8]")
AdamW(model, backend="trito[n]")
AdamW(model, mup="spectra[l]")
Muon(model, algorithm="normuo[n]", ns_dtype=torch.bfloat16)
Muon(model, adjust_lr_fn="origina[l]")
Muon(model, ns_coefficients="polar_expres[s]")
Muon(model, ns_dtype="bfloat1[6]")
Muon(model, normuon_beta[2]=0.9)
build_optimizer(model, optimizer_type="muo[n]")
build_optimizer(model, skip_abov[e]=5.0)
use_in_trainer(None, optimizer_type="muo[n]")
use_in_trainer(None, state_dtyp[e]="int8")
use_in_nanotron(master_weights="float3[2]")
use_in_nanotron(rule[s]=None)
get_megatron_optimizer(None, model, mu[p]="spectral")
get_custom_lr_for_named_parameters("STANDAR[D]", 0.1, model.named_parameters(), model)
OptimizerConfig(optimizer="muo[n]")
OptimizerConfig(lr_decay_style="cosin[e]")
OptimizerConfig().build_optimizer(model, param_group[s]=None)
OptimizerConfig().build_loss_scaler(patienc[e]=3)
OptimizerParamScheduler(None, 0, 1, 0, 1, 9, "cosin[e]", 0, 0, None, "constant")
clip_grad_norm_(model.parameters(), 1.0, pipeline_grou[p]=None)
AdamW(model).load_state_dict({}, keep_option[s]=True)
""".strip().splitlines()


@pytest.mark.e2e
def test_mypy_finds_each_misspelt_keyword_or_choice(tmp_path):
    head = [
        "import torch",
        f"from fused_optim import {', '.join(fused_optim.__all__)}",
        "model = torch.nn.Identity()",
    ]
    right, wrong = ([re.sub(r"\[(\w)\]", form, call) for call in CALLS] for form in (r"\1", r"\1\1"))
    (program := tmp_path / "program.py").write_text("\n".join([*head, *right, *wrong]))
    environment = os.environ | {"MYPYPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    output = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    ).stdout
    lines = {int(number) - len(head) - 1 for number in re.findall(r"program.py:(\d+): error", output)}
    assert lines == set(range(len(CALLS), 2 * len(CALLS))), output


def classes_in(hint):
    if inspect.isclass(hint):
        yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def public_functions(value):
    if not inspect.isclass(value):
        yield value
        return
    yield value  # its fields
    for name in dir(value):
        member = inspect.getattr_static(value, name)
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            yield member


@pytest.mark.parametrize("name", fused_optim.__all__)
def test_every_class_in_a_public_signature_is_exported(name):
    exported = [getattr(fused_optim, one) for one in fused_optim.__all__]
    for function in public_functions(getattr(fused_optim, name)):
        if function.__module__.startswith("fused_optim"):
            for key, hint in typing.get_type_hints(function).items():
                ours = [kind for kind in classes_in(hint) if kind.__module__.startswith("fused_optim")]
                assert key.startswith("_") or all(kind in exported for kind in ours), (function, key)
