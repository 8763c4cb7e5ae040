"""The rules of docs/architecture.md that a program can hold."""

import ast
import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from radon.complexity import cc_visit_ast
from radon.visitors import Function

import fused_optim
from tests.support.models import mlp

ROOT = Path(__file__).parents[2]
# Each imports only what stands on an earlier line.
ORDER = """
common
types
presets
tensors tuning schedule
algorithms
state groups
planning
distributed
engine
backward weights
builder base
optimizer loss_scaler
adamw muon multi fusing
lion ademamix
diagnostics resume
integrations check demo
_old_pickles __main__
__init__
"""
LEVELS = {name: level for level, line in enumerate(ORDER.splitlines()) for name in line.split()}


def sources(folder):
    for path in (ROOT / folder).rglob("*.py"):
        yield path.relative_to(ROOT / folder), ast.parse(path.read_text(encoding="utf-8"))


def imports(tree, package):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def test_packages_import_one_way():
    for path, tree in sources("fused_optim"):
        own = Path(path.parts[0]).stem
        for top, *rest in imports(tree, ".".join(["fused_optim", *path.parent.parts])):
            # An optimizer asks `_old_pickles` to upgrade an old pickle, while it is being unpickled.
            if top == "fused_optim" and rest[0] not in (own, "_old_pickles"):
                assert LEVELS[rest[0]] < LEVELS[own], f"{path} imports {rest[0]}"
    for path, tree in sources("kernels"):
        assert "fused_optim" not in [name[0] for name in imports(tree, ".".join(path.parent.parts))], path


def test_every_class_says_what_it_is():
    for path, tree in (*sources("fused_optim"), *sources("kernels")):
        for node in ast.walk(tree):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), f"{path}: {node.name}"


def test_one_module_reads_a_groups_algorithm():
    def has_key(tree):
        return any(isinstance(node, ast.Constant) and node.value == "use_muon" for node in ast.walk(tree))

    assert [path.name for path, tree in sources("fused_optim") if has_key(tree)] == ["selection.py"]


def test_one_module_reads_the_stack_or_the_heap():
    reads = re.compile(
        r"\b(_getframe|currentframe|walk_stack|extract_stack|f_locals|get_objects|get_referrers)\b"
    )
    reads = re.compile(rf"{reads.pattern}|inspect\.(stack|getgenerator)|\blocals\(\)")
    found = [
        path.name
        for path, tree in (*sources("fused_optim"), *sources("kernels"))
        if reads.search(ast.unparse(tree))
    ]
    assert found == ["introspection.py"]


def test_the_core_names_no_framework():
    """The schedule and the loss scaler credit Megatron-LM, and read its checkpoints."""
    names = re.compile(
        "megatron|nanotron|veomni|verl\\b|torchtitan|accelerate\\b|lightning|deepspeed(?!engine)",
        re.IGNORECASE,
    )
    texts = {
        path: (ROOT / "fused_optim" / path).read_text(encoding="utf-8") for path, _ in sources("fused_optim")
    }
    found = {
        str(path) for path, text in texts.items() if path.parts[0] != "integrations" and names.search(text)
    }
    assert found == {"__init__.py", "_old_pickles.py", "loss_scaler.py", "schedule.py"}


@pytest.mark.slow
def test_no_function_has_more_than_20_paths():
    for path, tree in (*sources("fused_optim"), *sources("kernels")):
        for block in cc_visit_ast(tree):
            assert not isinstance(block, Function) or block.complexity <= 20, f"{path}: {block.name}"


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_a_steady_step_runs_through_few_files(options):
    (model := mlp())[0].bias.requires_grad_(False)
    optimizer, files = fused_optim.Muon(model, **options), set()
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.step()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    ours = {file for file in files if {"fused_optim", "fused_optim_kernels"} & {*Path(file).parts}}
    assert 10 < len(ours) <= 18, sorted(ours)


def test_the_version_is_the_installed_one():
    assert fused_optim.__version__ == importlib.metadata.version("fused-optim")
