"""The rules of docs/architecture.md that a program can hold."""

import ast
import importlib.metadata
import importlib.util
from pathlib import Path

import fused_optim

ROOT = Path(__file__).parents[2]
# Each imports only what stands on an earlier line.
ORDER = """
common
tensors tuning schedule
algorithms
state groups
planning group_list
distributed
monitoring
step weights
backward loading
optimizer
adamw muon multi
loss_scaler diagnostics resume
build
config check demo
integrations
_old_paths __main__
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
    assert len(list(ROOT.glob("fused_optim/*.py"))) <= 14
    for path, tree in sources("fused_optim"):
        own = Path(path.parts[0]).stem
        for top, *rest in imports(tree, ".".join(["fused_optim", *path.parent.parts])):
            if top == "fused_optim" and rest[0] != own:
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


def test_the_version_is_the_installed_one():
    assert fused_optim.__version__ == importlib.metadata.version("fused-optim")
