"""Writes api.md from the docstrings of `fused_optim.__all__`: `python docs/make_api.py`."""

import enum
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import google

import fused_optim
from fused_optim.diagnostics.coordinate_check import CoordinateCheck
from fused_optim.engine.norms import Norms, ParamNorms

_RESULTS = (CoordinateCheck, Norms, ParamNorms)  # which only the library makes

_HEADER = """# API reference

The names in `fused_optim.__all__` and [torchtitan's `FusedOptim`](frameworks.md#torchtitan) are the whole
public interface, and `fused_optim.__version__` is its version. `docs/make_api.py` makes this page from
the docstrings.
"""


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _prose(value: Any) -> Iterator[str]:
    doc = google.parse(inspect.getdoc(value))
    yield from filter(None, (doc.short_description, doc.long_description))
    if doc.params:
        rows = (f"| `{one.arg_name}` | {' '.join(str(one.description).split())} |" for one in doc.params)
        yield "\n".join(["| name | meaning |", "|---|---|", *rows])


def _members(kind: type) -> Iterator[str]:
    """Those with a docstring of ours. `Muon` shares most with `AdamW`, under which they stand."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("fused_optim.")]
    for base in bases[:1] if kind is fused_optim.Muon else bases:
        for name, member in vars(base).items():
            function = getattr(member, "fget", member)
            # torch puts a wrapper of `step` into each class that it has seen.
            is_own = isinstance(member, property) or getattr(member, "__qualname__", "").startswith(
                f"{base.__name__}."
            )
            if is_own and not name.startswith("_") and member.__doc__:
                yield f"### `{_signature(name, getattr(kind, name)) if function is member else name}`"
                yield from _prose(member)


def reference() -> str:
    parts = [_HEADER.rstrip()]
    for value in (*(getattr(fused_optim, name) for name in fused_optim.__all__), *_RESULTS):
        parts.append(f"## {value.__name__}")
        if isinstance(value, enum.EnumMeta):
            parts += _prose(value)
            continue
        if value not in _RESULTS:
            lines = textwrap.fill(_signature(value.__name__, value), 116, subsequent_indent="    ")
            parts.append(f"```text\n{lines}\n```")
        parts += [*_prose(value), *(_members(value) if inspect.isclass(value) else ())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
