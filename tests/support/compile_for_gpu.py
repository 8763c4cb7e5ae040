"""Compiles every Triton kernel for a real GPU without one, through the optimizers' own launch code.

`python -m tests.support.compile_for_gpu sm_90 all` prints a JSON report of the machine code.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton

from fused_optim import AdamW, AdEMAMix, Lion, Muon, fuse
from fused_optim.algorithms.ns_coefficients import DEFAULT
from fused_optim_kernels.interface import Pass
from fused_optim_kernels.line_table import LinePass
from fused_optim_kernels.table import Operand
from fused_optim_kernels.triton import TritonBackend, launch
from tests.support.formulas import one_of_each
from tests.support.iterations import bind, methods_for
from tests.support.modes import MODES
from tests.support.stand_in import standing_in_for
from tests.support.targets import CPU, Target

LARGE = [(512, 1024), (1024, 512), (512, 512)]
DEGREE_9 = {"ns_coefficients": "degree9", "ns_steps": 3}


def kernels():
    """Every `triton.jit` function that is launched, as opposed to called by another."""
    modules = [
        module for name, module in sys.modules.items() if name.startswith("fused_optim_kernels.triton.")
    ]
    found = {}
    for module in modules:
        with open(module.__file__, encoding="utf-8") as source:
            names = re.findall(r"\b(?:compiled|bound|_launch)\(\s*(_\w+)", source.read(), re.M)
        found |= {name: getattr(module, name) for name in names}
    return found


def variants(function):
    return [kernel for cache in function.device_caches.values() for kernel in cache[0].values()]


def read_nvidia(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        text = subprocess.run(dump, check=True, capture_output=True, text=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spills": int(re.search(r"STACK:(\d+)", text)[1]),
        "instructions": Counter(re.findall(r"\b(?:LDG|STG|HG?MMA|UTCHMMA|BAR|UTMA|F2FP)[\w.]*", text)),
    }


def read_amd(kernel):
    text = kernel.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
        "spills": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1]),
        "instructions": Counter(
            re.findall(r"\b(?:(?:global|buffer)_(?:load|store)|v_mfma|s_barrier)\w*", text)
        ),
        # A pipelined loop keeps a tile in shared memory from one turn to the next.
        "carries_tiles": bool(re.search(r"scf\.for.*memdesc", kernel.asm["ttgir"])),
    }


def describe(function, kernel):
    constants = {function.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    if "VARIANT" in constants:
        stored, used = constants["VARIANT"][:2]
        operands = {operand.name: stored[operand] for operand in Operand if used[operand]}
        kinds = LinePass if "places" in function.arg_names else Pass
        constants = {"PASS": kinds(constants.get("PASS", LinePass.SUM_BOTH)).name, "stored": operands}
    constants.pop("RULES", None)
    return {
        "constants": constants,
        "signature": {name: str(kind) for name, kind in kernel.src.signature.items()},
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        **(read_nvidia if "cubin" in kernel.asm else read_amd)(kernel),
    }


def step_in(dtype, **options):
    for kind in (AdamW, Muon):
        kind([CPU.param(32, 64, dtype=dtype)], **options, backend="triton").step()


def bind_products(ns_dtype, shapes):
    """Every method that tuning could try, in its cheapest form."""
    backend = TritonBackend(torch.device("cpu"))
    for shape in shapes:
        methods = methods_for(backend, shape, ns_dtype)
        for method in methods:
            if method.form == methods[0].form:
                bind(backend, torch.empty(1, *shape), (DEFAULT,) * 5, ns_dtype, method)


def step_on_chip(shapes, **options):
    Muon([CPU.param(*shape) for shape in shapes], **options, backend="triton").step()


def step_the_common_variants():
    """Every pass, every format, and every form of product on tensor cores."""
    step_in(torch.float32)
    step_in(torch.float32, max_grad_norm=1)
    # This packs in a pass of its own, as the exchange between ranks does.
    Muon([CPU.param(32, 64)], ns_steps=0, backend="triton").step()
    for mode in ("bf16+remainder", "bf16+stochastic+int8"):
        step_in(MODES[mode][0], **MODES[mode][1])
    AdamW([CPU.param(9)], track_norms=True, backend="triton").step()
    AdamW([CPU.param(9, dtype=torch.float16)], master_weights="float32", backend="triton").step()
    AdEMAMix([CPU.param(9, dtype=torch.bfloat16)], state_dtype="int8", backend="triton").step()
    Lion([CPU.param(32, 64)], hyperball=True, backend="triton").step()
    bind_products(torch.float16, LARGE)
    step_on_chip([(16, 16), (64, 256)])
    step_on_chip([(256, 64)], **DEGREE_9)
    assert launch.why_unusable(torch.device("cpu")) is None


def step_the_line_passes(modes):
    """Each direction, on 8-bit moments and a stochastic weight first, which crowd the registers most."""
    for dtype, options in modes:
        for tracks in (False, True):
            one_of_each(Target("triton", "cpu"), dtype, track_norms=tracks, **options)[1].step()


def step_on_whole_rows():
    """The longest rows that a program holds, in each dtype of the arithmetic, and the most operands."""
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        params = [CPU.param(2, TritonBackend.whole_line_bytes // max(4, dtype.itemsize), dtype=dtype)]
        Muon(params, algorithm="sinkhorn", backend="triton").step()
        AdamW(params, hyperball=True, amsgrad=True, track_norms=True, backend="triton").step()


def step_the_rarer_variants():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        step_in(dtype, max_grad_norm=1)
        AdamW([CPU.param(9, dtype=dtype)], amsgrad=True, backend="triton").step()
    for dtype, options in MODES.values():
        step_in(dtype, **options)
        step_in(dtype, track_norms=True, **options)
    for kind in (AdamW, Muon):
        param = CPU.param(32, 64, dtype=torch.bfloat16)
        param.main_grad = param.grad.float()
        kind([param], master_weights="remainder", backend="triton").step()
    for kind in (Lion, AdEMAMix):
        for dtype, options in (torch.float32, {}), (torch.bfloat16, {}), MODES["bf16+remainder"]:
            kind([CPU.param(9, dtype=dtype)], track_norms=True, backend="triton", **options).step()
    fuse(lambda grad: grad.sign())([CPU.param(9, dtype=torch.float64)], backend="triton").step()
    AdamW([CPU.param(9)], amsgrad=True, state_dtype=torch.int8, backend="triton").step()
    for ns_dtype in (torch.bfloat16, torch.float32):
        bind_products(ns_dtype, LARGE)
    for options in ({}, DEGREE_9):
        step_on_chip([shape for side in (16, 32, 64) for shape in [(side, 256), (256, side)]], **options)
    Muon([CPU.param(*shape) for shape in LARGE], **DEGREE_9, backend="triton").step()


def step_with_other_numbers(copies):
    """Other sizes, counts and hyperparameters than those above, and a group for each tensor."""
    groups = [
        {"params": [CPU.param(*shape)], "lr": 1e-3 * (copy + 1), "use_muon": len(shape) == 2}
        for copy in range(copies)
        for shape in [(48, 200), (16, 16), (80, 100), (copy + 1,)]
    ]
    Muon(
        groups,
        momentum=0.5,
        cautious_weight_decay=True,
        max_grad_norm=3,
        skip_nonfinite=True,
        backend="triton",
    ).step()


def main(gpu, extent):
    with standing_in_for(gpu) as driver:
        step_the_common_variants()
        if extent == "common":
            for options in ({"algorithm": "sinkhorn"}, {"algorithm": "normuon"}, {"hyperball": True}):
                Muon([CPU.param(32, 64)], **options, backend="triton").step()
        else:
            step_the_rarer_variants()
            step_the_line_passes([MODES["bf16+stochastic+int8"], (torch.bfloat16, {})])
            step_on_whole_rows()
        if extent == "every mode":
            step_the_line_passes([*MODES.values(), (torch.float32, {}), (torch.float64, {})])
        compiled = {name: [describe(f, kernel) for kernel in variants(f)] for name, f in kernels().items()}
        launches = []
        for copies in (1, 16):
            driver.launches.clear()
            step_with_other_numbers(copies)
            launches.append([(one.kernel, one.stream) for one in driver.launches])
    recompiled = sum(len(variants(f)) - len(compiled[name]) for name, f in kernels().items())
    print(json.dumps({"kernels": compiled, "launches": launches, "recompiled": recompiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
