"""The interpreter checks a kernel's arithmetic, but not that it compiles, nor into what."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fused_optim_kernels.interface import Pass
from tests.support.targets import HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture(scope="module")
def report():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for_gpu", "90"]
    root = Path(__file__).parents[2]
    return json.loads(
        subprocess.run(command, cwd=root, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def test_every_kernel_compiles_for_sm_90_without_spilling(report):
    assert report["kernels"].keys() == {"_prepare", "_run_chunk", "_sum_rows", "_product"}
    for variants in report["kernels"].values():
        assert {variant["stack"] for variant in variants} == {0}


def test_every_pass_moves_16_bytes_at_a_time(report):
    variants = report["kernels"]["_run_chunk"]
    assert {v["constants"]["PASS"] for v in variants} == {kind.name for kind in Pass}
    for variant in variants:
        assert "LDG.E.128" in variant["instructions"]
        if variant["constants"]["PASS"] in ("ADAMW", "MOMENTUM", "APPLY"):
            assert "STG.E.128" in variant["instructions"]


def test_a_misaligned_gradient_alone_loses_its_vector_loads(report):
    """Too many would mean a false alignment hint, which faults on a GPU and passes in the interpreter."""
    wanted = {"PASS": "ADAMW", "stored": ["fp32"] * 4}
    (adamw,) = (variant for variant in report["kernels"]["_run_chunk"] if variant["constants"] == wanted)
    # A thread has two vectors of each operand: four operands on the aligned path, three on the other.
    assert (adamw["instructions"]["LDG.E.128"], adamw["instructions"]["STG.E.128"]) == (
        2 * (4 + 3),
        2 * (3 + 3),
    )


def test_products_are_pipelined_and_use_tensor_cores_only_in_16_bits(report):
    for variant in report["kernels"]["_product"]:
        instructions = " ".join(variant["instructions"])
        assert "LDGSTS" in instructions
        assert (
            ("MMA" in instructions) == ("HGMMA" in instructions) == (variant["signature"]["out"] != "*fp32")
        )
        assert variant["shared"] <= 99 * 1024  # what a consumer card has


def test_the_clipping_limit_keeps_its_64_bits(report):
    assert {variant["signature"]["max_norm"] for variant in report["kernels"]["_prepare"]} == {"fp64"}


def test_other_sizes_counts_and_hyperparameters_compile_nothing_new(report):
    assert report["recompiled"] == 0


def test_launches_do_not_grow_with_tensors_or_groups(report):
    few, many = report["launches"]
    assert few == many > 0
