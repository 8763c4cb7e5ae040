"""Writes api.md from the docstrings of `fused_optim.__all__`: `python docs/make_api.py`."""

import enum
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import google
from typing_extensions import is_typeddict

import fused_optim

# Only the library makes these.
_RESULTS = ("FusedOptimizer", "RuleOptimizer", "MegatronOptimizer", "CoordinateCheck", "Norms", "ParamNorms")

_HEADER = """# API reference

The public interface is the names in `fused_optim.__all__`, the aliases in `fused_optim.types`, and
[torchtitan's `FusedOptim`](frameworks.md#torchtitan). `fused_optim.__version__` is its version. An argument
is described where it first appears. `docs/make_api.py` makes this page from the docstrings.
"""


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _prose(value: Any, described: set[str]) -> Iterator[str]:
    """Yields a docstring's paragraphs, and a table of the arguments that have not been `described`."""
    doc = google.parse(inspect.getdoc(value))
    yield from filter(None, (doc.short_description, doc.long_description))
    rows = [f"| `{one.arg_name}` | {' '.join(str(one.description).split())} |" for one in doc.params]
    if new := [row for row in rows if row not in described]:
        described.update(new)
        yield "\n".join(["| name | meaning |", "|---|---|", *new])


def _members(kind: type) -> Iterator[str]:
    """Yields the members with a docstring of ours. The optimizers' shared ones stand under their base."""
    for base in kind.__mro__[: 2 if kind is fused_optim.FusedOptimizer else 1]:
        for name, member in vars(base).items():
            function = getattr(member, "fget", member)
            # torch puts a wrapper of `step` into each class that it has seen.
            is_own = getattr(function, "__qualname__", "").startswith(f"{base.__name__}.")
            if is_own and not name.startswith("_") and member.__doc__:
                yield f"### `{_signature(name, getattr(kind, name)) if function is member else name}`"
                yield from _prose(member, set())


def reference() -> str:
    parts, described, options = [_HEADER.rstrip()], set[str](), []
    for name in fused_optim.__all__:
        value = getattr(fused_optim, name)
        if is_typeddict(value):
            options.append(f"| `{name}` | {inspect.getdoc(value)} |")
            continue
        parts.append(f"## {name}")
        if not (name in _RESULTS or isinstance(value, enum.EnumMeta)):
            lines = textwrap.fill(_signature(name, value), 116, subsequent_indent="    ")
            parts.append(f"```text\n{lines}\n```")
        parts += [*_prose(value, described), *(_members(value) if inspect.isclass(value) else ())]
    parts += ["## Types of options", "\n".join(["| `TypedDict` | meaning |", "|---|---|", *options])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
