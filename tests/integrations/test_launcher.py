"""`python -m fused_optim run`. `.ci/frameworks` runs it on TRL and LLaMA-Factory, and under torchrun."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fused_optim.__main__ import main

pytestmark = pytest.mark.e2e

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys

assert "transformers" not in sys.modules  # a script may set HF_HOME first
import beside
from tests.support.hugging_face import llama, trainer_of

if __name__ == "__main__":
    for _ in range(2):
        trainer = trainer_of(llama(), "out", max_steps=1, optim_args="state_dtype=int8")
        trainer.train()
        print(type(trainer.optimizer.optimizer).__name__, trainer.optimizer.state_dtype, sys.argv[1:])
    sys.exit(0)
"""


def launch(folder, *arguments):
    paths = [str(ROOT), os.environ.get("PYTHONPATH", "")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-m", "fused_optim", "run", *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("target", [["scripts/train.py"], ["-m", "train"]], ids=["script", "module"])
def test_every_trainer_of_an_unchanged_script_gets_our_optimizer(tmp_path, target):
    folder = tmp_path if "-m" in target else tmp_path / "scripts"
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "beside.py").touch()
    process = launch(tmp_path, "-o", "optimizer_type=muon", *target, "-o", "x", "--help=no", "-m")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Muon torch.int8 ['-o', 'x', '--help=no', '-m']") == 2
    said = "14 tensors with Muon and 15 tensors with AdamW. Options: optimizer_type=muon, state_dtype=int8."
    assert process.stderr.count(said) == 2


@pytest.mark.parametrize(
    ("code", "status", "says_so"), [("", 1, True), ("exit(0)", 1, True), ("exit(3)", 3, False)]
)
def test_a_script_without_a_trainer_fails(tmp_path, code, status, says_so):
    (tmp_path / "train.py").write_text(code)
    process = launch(tmp_path, "train.py")
    assert process.returncode == status
    assert ("train.py made no transformers.Trainer" in process.stderr) == says_so


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "optimiser_type=muon", __file__], "Did you mean 'optimizer_type'"),
        (["-o", "optimizer_type=moon", __file__], "optimizer_type must be"),
        (["-o", "muon", __file__], "key=value"),
        (["-o", "lr=1e-3", __file__], "Set learning_rate"),
        (["trl.scripts.sft"], "put -m before its name"),
        (["trl", "sft"], "-m trl.scripts.sft"),
        (["-m", "llamafactory.cli", "train"], "-m llamafactory.launcher"),
        (["/usr/bin/torchrun", "train.py"], "-m fused_optim run SCRIPT"),
    ],
)
def test_a_bad_command_raises_before_the_script_starts(capsys, arguments, message):
    with (
        mock.patch.object(sys, "argv", ["fused_optim", "run", *arguments]),
        pytest.raises(SystemExit, match="2"),
    ):
        main()
    assert message in capsys.readouterr().err


def test_importing_us_imports_no_stack():
    code = "import sys, fused_optim.__main__; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "fused_optim" in imported.split()
    assert not {"transformers", "accelerate", "timm", "axolotl", "swift", "deepspeed"} & set(imported.split())
