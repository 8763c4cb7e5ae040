"""Tests the tests: plants one kernel bug at a time in a copy of the tree, and runs the suite on it.

`python -m tests.fuzz.planted_bugs` prints the test that caught each, and fails if any got through.
With words as its arguments, it plants only the bugs whose names have one.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRITON = "kernels/fused_optim_kernels/triton"

# The file, the right code, and the wrong code.
BUGS = {
    "a tail's mask is one too long": (
        f"{TRITON}/walk.py",
        "position, position < end, constants",
        "position, position <= end, constants",
    ),
    "a misaligned gradient gets an alignment hint": (
        f"{TRITON}/walk.py",
        "if bases[c.GRAD] % VARIANT.alignments[c.GRAD] == 0:",
        "if bases[c.GRAD] % 2 == 0:",
    ),
    "a large matrix's norm misses chunks": (
        f"{TRITON}/walk.py",
        "chunk += BLOCK",
        "chunk += 2 * BLOCK",
    ),
    "a batch's offset has 32 bits": (
        f"{TRITON}/product.py",
        "item = item.to(tl.int64)",
        "pass",
    ),
    "a diagonal tile is left unsymmetric": (
        f"{TRITON}/tiles.py",
        "tl.where(along[:, None] >= along[None, :], tile, mirrored)",
        "tile",
    ),
    "bfloat16's ties do not go to even": (
        f"{TRITON}/floats.py",
        "((as_bits(value) >> 16) & 1) + 0x7FFF",
        "0x8000",
    ),
    "the rounding noise is the same in every step": (
        f"{TRITON}/passes.py",
        "(tl.uint32)) + clock)",
        "(tl.uint32)))",
    ),
    "a step count races with its own load": (f"{TRITON}/prepare.py", "tl.debug_barrier()", "pass"),
    "a tail's padding is written back": (
        "csrc/walk.h",
        "/*kGather=*/false>(op, tiles[op], position, count)",
        "/*kGather=*/false>(op, tiles[op], position, padded)",
    ),
    "every chunk uses the first one's 8-bit scales": (
        "csrc/walk.h",
        "scales_of(op) + (position + done) / kBlock",
        "scales_of(op) + (position + done) % kChunk / kBlock",
    ),
}
# Quickest first. Only the backend's own tests can fail.
TRITON_TESTS = [
    ["tests/kernels/test_accesses.py"],
    ["-k", "triton and (mirrored or a_tie or noise or decays)", "tests/kernels", "tests/algorithms"],
    ["-k", "sm_90", "tests/kernels"],
    ["-k", "triton and not compiles", "tests"],
]
CPP_TESTS = [
    [
        "-k",
        "cpu-cpu or test_cpu",
        "tests/fuzz",
        "tests/algorithms",
        "tests/state",
        "tests/planning",
        "tests/kernels",
    ]
]


def first_failure(copy, file, right, wrong):
    source = (copy / file).read_text()
    assert source.count(right) == 1, f"{file} has changed: plant {wrong!r} anew"
    (copy / file).write_text(source.replace(right, wrong))
    environment = os.environ | {"PYTHONPATH": f"{copy}{os.pathsep}{copy / 'kernels'}"}

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=copy, env=environment, capture_output=True, text=True
        )

    if is_cpp := file.startswith("csrc"):
        run("setup.py", "build_ext", "--inplace", "--force").check_returncode()
    for selection in CPP_TESTS if is_cpp else TRITON_TESTS:
        result = run("-m", "pytest", "-xv", "--hypothesis-profile=unshrunk", "-m", "not thorough", *selection)
        if result.returncode == 1 or result.returncode < 0:  # a failure, or a crash
            return re.findall(r"^(tests/\S+::\S+)", result.stdout, re.M)[-1]
        result.check_returncode()
    return None


def main():
    caught = 0
    bugs = {name: bug for name, bug in BUGS.items() if any(word in name for word in sys.argv[1:] or [""])}
    for name, bug in bugs.items():
        with tempfile.TemporaryDirectory() as folder:
            ignored = shutil.ignore_patterns(".*", "build", "__pycache__")
            test = first_failure(shutil.copytree(ROOT, Path(folder, "tree"), ignore=ignored), *bug)
        caught += test is not None
        print(f"{name:<48}{test or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(bugs)} caught")
    sys.exit(caught < len(bugs))


if __name__ == "__main__":
    main()
