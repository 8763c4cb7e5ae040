"""Fills the benchmark page's template with the tables of one run."""

import hashlib
import platform
from pathlib import Path

import jinja2
import torch

from bench.results import markdown

TEMPLATE = Path(__file__).with_name("page.md.jinja")
SOURCES = ("fused_optim/**/*.py", "kernels/**/*.py", "csrc/**/*.h", "csrc/**/*.cpp")


def has_bfloat16_units():
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def machine():
    cpu = torch.cpu.get_capabilities()
    return (
        f"{cpu['cpu_name']}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()} "
        f"{'with' if has_bfloat16_units() else 'without'} bfloat16 units, "
        f"torch {torch.__version__.partition('+')[0]}, Python {platform.python_version()}"
    )


def digest_of_the_code(root):
    paths = sorted(path for pattern in SOURCES for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def render(tables, machine):
    """Returns the page. It must show each table exactly once."""
    left = dict(tables)

    def table(name, heading):
        if name not in left:
            raise ValueError(
                f"{TEMPLATE.name} asks for the table {name!r} twice, or no benchmark reports it."
            )
        return markdown(left.pop(name), heading)

    source = TEMPLATE.read_text(encoding="utf-8")
    template = jinja2.Template(source, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    text = template.render(table=table, machine=machine)
    if left:
        raise ValueError(f"{TEMPLATE.name} does not show the tables {sorted(left)}.")
    return text
