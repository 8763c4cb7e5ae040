import re
from unittest import mock

import pytest
import torch

import fused_optim_kernels
from fused_optim import Muon
from fused_optim_kernels import select_backend
from fused_optim_kernels.cpu import library
from tests.support import reference
from tests.support.spectra import orthogonalized
from tests.support.stand_in import report_of
from tests.support.targets import HAS_GPU, HAS_TRITON


@pytest.fixture(autouse=True)
def _forget_earlier_warnings():
    caches = fused_optim_kernels._warn_of_eager, fused_optim_kernels._why_no_triton
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.filterwarnings("error")
def test_the_cpu_gets_the_compiled_kernels():
    assert select_backend(torch.device("cpu")).name == "cpu"


def test_a_device_without_kernels_gets_eager_and_one_warning():
    with pytest.warns(UserWarning, match="slower eager backend on xpu") as warnings:
        names = [select_backend(torch.device("xpu", index)).name for index in range(2)]
    assert (names, len(warnings)) == (["eager", "eager"], 1)


def test_a_backend_asked_for_by_name_never_falls_back(monkeypatch):
    with pytest.raises(RuntimeError, match="backend='cpu' cannot update tensors on cuda:0"):
        select_backend(torch.device("cuda:0"), "cpu")
    monkeypatch.setattr(library, "_ABI_VERSION", -1)
    library.load.cache_clear()
    with pytest.raises(
        RuntimeError, match=r"backend='cpu' is not available: .* different version of the source"
    ):
        select_backend(torch.device("cpu"), "cpu")


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_triton_refuses_memory_that_it_cannot_address():
    with pytest.raises(RuntimeError, match="backend='triton'"):
        select_backend(torch.device("cpu" if HAS_GPU else "cuda:0"), "triton")


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.compiles
def test_without_a_c_compiler_a_gpu_gets_eager_and_one_message():
    report = report_of("tests.support.without_compiler")
    (message,) = report["warnings"]
    assert report["backends"] == ["eager", "eager"]
    assert re.search("slower eager backend on cuda: .*Failed to find C compiler", message)
    assert re.match("backend='triton' is not available: .*Failed to find C compiler", report["error"])


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_a_gpu_before_ampere_multiplies_through_cublas_with_one_message():
    from fused_optim_kernels.triton import launch, methods

    methods._warn_of_old_gpu.cache_clear()
    device = "cuda" if HAS_GPU else "cpu"
    matrices = [torch.randn(shape, device=device) for shape in [(16, 80), (144, 96)]]
    with (
        mock.patch.object(methods, "target_of", return_value=launch.Target("cuda", 75, 32)),
        mock.patch.dict(methods.PRODUCT_KERNELS, {"blas": methods.PRODUCT_KERNELS["blas"]}, clear=True),
        mock.patch.object(methods, "on_chip", None),
        pytest.warns(UserWarning, match="compute capability 8.0, and this GPU has 7.5") as warnings,
    ):
        results = [orthogonalized(Muon, matrix, backend="triton") for matrix in matrices]
    assert len(warnings) == 1
    for result, matrix in zip(results, matrices):
        assert reference.relative_error(result, reference.newton_schulz(matrix)) < 0.004
