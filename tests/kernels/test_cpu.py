import math
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon
from fused_optim_kernels.cpu import library
from fused_optim_kernels.eager import product as blas
from fused_optim_kernels.interface import Product
from tests.support.operations import Operations
from tests.support.targets import CPU
from tests.support.tensors import WRITABLE_LAYOUTS, Fenced, assert_identical, snapshot, take_steps

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.fixture(params=library.supported_kernels())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", request.param)
    assert CPU.kernels().instruction_set == request.param


def run(backend, **options):
    torch.manual_seed(0)
    params = [
        nn.Parameter(Fenced(torch.randn(shape).to(dtype), layout, "cpu").tensor)
        for shape in [(7, 5, 3), (3, 5001)]
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for layout in WRITABLE_LAYOUTS
    ]
    optimizer = AdamW(params, amsgrad=True, backend=backend, **options)
    take_steps(optimizer, range(2))
    return [entry | {"norm": optimizer.grad_norm} for entry in snapshot(optimizer)]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("master_weights", [None, "float32", "stochastic"])
@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.slow
def test_every_instruction_set_gives_the_portable_paths_bits(monkeypatch, master_weights, state_dtype):
    options = {"max_grad_norm": 1e9, "master_weights": master_weights, "state_dtype": state_dtype}
    result = run("cpu", **options)
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "portable")
    assert_identical(result, run("cpu", **options))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [1.0, 0.75, 2**-5, -3.0])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(dtype, factor):
    values = torch.arange(2**16).to(torch.uint16).view(dtype)
    param = nn.Parameter(values.clone())
    param.grad = torch.zeros_like(param)
    AdamW([param], lr=1, weight_decay=1 - factor, master_weights="nearest", backend="cpu").step()
    assert_identical(param.detach(), (values.float() * factor).to(dtype))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.filterwarnings("ignore:The gradient of")
@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.parametrize("option", [None, "amsgrad", "cautious_weight_decay", "track_norms"])
def test_narrow_moments_get_eagers_bits_before_and_after_a_nan(state_dtype, option):
    """The loops take runs of elements, and the general one takes over at the run that needs the guard."""
    options = {option: True} if option else {}

    def stepped(backend):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(9001, dtype=torch.bfloat16))
        optimizer = AdamW([param], state_dtype=state_dtype, backend=backend, **options)
        for spoilt in ([], [700], [0, 8999], []):
            param.grad = torch.randn_like(param) * 10 ** torch.randn_like(param)
            param.grad[spoilt] = math.nan
            optimizer.step()
        return snapshot(optimizer)

    assert_identical(stepped("cpu"), stepped("eager"))


def test_panels_never_go_to_baddbmm():
    """On bfloat16 units it would copy each slice, and transpose those of a tall matrix as it did so."""
    tall, out = torch.randn(2, 8, 384, dtype=torch.bfloat16), torch.empty(2, 384, 384, dtype=torch.bfloat16)
    launches = blas.bind(Product(tall.mT, tall, out, symmetric=True))
    with Operations() as operations:
        for launch in launches:
            launch()
    assert (operations.counts["addmm"], operations.counts["baddbmm"], operations.allocated) == (8, 0, 0)
    torch.testing.assert_close(out, tall.mT @ tall)


def test_the_number_of_threads_changes_no_bit():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = run("cpu", max_grad_norm=1)
        torch.set_num_threads(5)
        assert_identical(run("cpu", max_grad_norm=1), alone)
    finally:
        torch.set_num_threads(threads)


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("FUSED_OPTIM_CPU_ISA", raising=False)
    features = torch.cpu.get_capabilities()
    available = [
        name
        for name, key in [("avx512", "avx512_f"), ("avx2", "avx2"), ("neon", "neon")]
        if features.get(key)
    ]
    assert CPU.kernels().instruction_set == [*available, "portable"][0]


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"FUSED_OPTIM_CPU_ISA=mmx, but this CPU can only run .*portable"):
        Muon([CPU.param(4, 4)]).step()


def compare_with_portable(folder, compiler, kernel, source, *flags, emulator=()):
    sources = [HERE / "compare_with_portable.cpp", CSRC / "portable.cpp", source]
    options = ["-std=c++17", "-O1", "-ffp-contract=off", f"-I{CSRC}", f"-DKERNEL={kernel}", *flags]
    subprocess.run([compiler, *options, *sources, "-o", folder / "compare"], check=True)
    result = subprocess.run([*emulator, folder / "compare"], capture_output=True, text=True, check=False)
    assert (result.stdout, result.returncode) == ("1976 launches agree\n", 0)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
@pytest.mark.compiles
def test_neon_under_an_emulator(tmp_path):
    compare_with_portable(
        tmp_path, "aarch64-linux-gnu-g++", "run_neon", CSRC / "neon.cpp", "-static", emulator=["qemu-aarch64"]
    )


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ on x86-64")
@pytest.mark.compiles
def test_the_avx512_body_with_its_intrinsics_spelt_out(tmp_path):
    """No emulator has AVX-512. This checks the 16-lane code on any x86 CPU, but not the instructions."""
    source = re.sub(r"#pragma GCC target.*", "", (CSRC / "avx512.cpp").read_text())
    (tmp_path / "avx512.cpp").write_text(source.replace("<immintrin.h>", f'"{HERE / "plain_avx512.h"}"'))
    compare_with_portable(tmp_path, "g++", "run_avx512", tmp_path / "avx512.cpp", "-Wno-psabi")
