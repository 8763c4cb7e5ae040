"""Each way of installing gives a package that runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.e2e

ROOT = Path(__file__).parents[2]

PROGRAM = """
import contextlib, importlib.resources, sys, warnings, torch, fused_optim, fused_optim_kernels
from fused_optim.demo import run_demo

assert all(module.__file__.startswith(sys.argv[1]) for module in (fused_optim, fused_optim_kernels))
assert importlib.resources.files(fused_optim).joinpath("py.typed").is_file()
with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(sys.stderr):
    warnings.simplefilter("always")
    run_demo(steps=1)
backend = fused_optim_kernels.select_backend(torch.device("cpu")).name
print(backend, sum("eager backend" in str(warning.message) for warning in caught))
"""


def run(*command, cwd, **environment):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy without build products."""
    copy = tmp_path / "source"
    for folder in ("csrc", "fused_optim", "kernels"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


def install_and_run(requirement, folder, **environment):
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(*pip, "--target", site, requirement, cwd=folder, **environment)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {
        "fused_optim",
        "fused_optim_kernels",
    }
    return run(
        sys.executable, "-c", PROGRAM, site, cwd=folder, PYTHONPATH=str(site), CUDA_VISIBLE_DEVICES=""
    ).strip()


def test_from_a_wheel_that_is_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = (source / "dist").glob("*-cp310-abi3-*.whl")
    assert install_and_run(wheel, tmp_path, CC="false", CXX="false") == "cpu 0"


@pytest.mark.thorough
def test_from_a_git_url(source, tmp_path):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-qm",
        "test",
        cwd=source,
    )
    assert install_and_run(f"git+{source.as_uri()}", tmp_path) == "cpu 0"


def test_without_a_compiler_it_runs_on_eager_and_says_so_once(source, tmp_path):
    assert install_and_run(source, tmp_path, CC="no-such-compiler", CXX="no-such-compiler") == "eager 1"
