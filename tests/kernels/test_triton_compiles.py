"""The interpreter checks a kernel's arithmetic, but not that it compiles, nor into what."""

import pytest

from fused_optim_kernels.interface import Pass
from tests.support.stand_in import GPUS, STREAM, report_of
from tests.support.targets import HAS_TRITON

pytestmark = pytest.mark.compiles

BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "uint16": 2, "int16": 2, "int8": 1}
MOMENTS, WEIGHTS = {"STATE0", "STATE1", "STATE2"}, {"PARAM", "MASTER", "AVERAGE"}
WRITTEN = {"ADAMW": MOMENTS | WEIGHTS, "APPLY": WEIGHTS, "PACK": {"MATRIX"}, "SUM_SQUARES": set()}
WRITTEN |= {"RULE": MOMENTS | WEIGHTS, "DIRECTION": MOMENTS | {"MATRIX"}}
TENSOR_CORES = {"sm_80": "HMMA", "sm_90": "HGMMA", "sm_100": "UTCHMMA", "sm_120": "HMMA", "gfx942": "v_mfma"}
PRODUCTS, WITH_TMA = ("_product", "_tma_product"), ("sm_90", "sm_100")
# For each TMA configuration: its most KiB of shared memory, and its programs on an H100's multiprocessor.
TMA_ROOM = {
    "tma": (99, 2),
    "tma-deep": (193, 1),
    "tma-persistent": (193, 1),
    "tma-wide": (193, 1),
    "tma-wide-persistent": (209, 1),
}


# One test for each target, since compiling is all of its time.
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(
    ("gpu", "extent"),
    [
        *(pytest.param(gpu, "common", marks=() if gpu == "sm_90" else pytest.mark.thorough) for gpu in GPUS),
        pytest.param("sm_90", "all", marks=pytest.mark.thorough),
    ],
)
def test_machine_code(gpu, extent, request):
    extent = "every mode" if request.config.getoption("--all-variants") else extent
    report = report_of("tests.support.compile_for_gpu", gpu, extent)
    kernels = report["kernels"]
    assert kernels.keys() == {
        "_probe",
        "_prepare",
        "_run_chunk",
        "_run_tile",
        "_sum_both",
        "_sum_segments",
        "_settle_scales",
        "_normuon_factors",
        "_normuon_rates",
        "_hyperball_rates",
        "_iterate",
        *PRODUCTS,
    }
    assert {name for name in kernels if not kernels[name]} == (set() if gpu in WITH_TMA else {"_tma_product"})
    for variant in kernels.pop("_tma_product"):
        check_tma_product(variant, gpu)
    for variant in (variant for variants in kernels.values() for variant in variants):
        assert variant["spills"] == 0, variant
        assert variant["shared"] <= min(GPUS[gpu], 99) * 1024, variant  # sm_86 and sm_89 run sm_80's code

    assert {variant["constants"]["PASS"] for variant in kernels["_run_chunk"]} == {kind.name for kind in Pass}
    for variant in kernels["_run_chunk"]:
        check_vectors(variant, gpu)
    for variant in kernels["_run_tile"] + kernels["_sum_both"]:
        assert any(name.startswith("LDG.E.128") or "dwordx4" in name for name in variant["instructions"]), (
            variant
        )
    for variant in kernels["_product"]:
        check_product(variant, gpu)
    for variant in kernels["_iterate"]:
        assert any("MMA" in name or "v_mfma" in name for name in variant["instructions"]), variant
    if gpu == "sm_90":
        for variant in kernels["_product"]:
            check_on_hopper(variant, programs=2)
    assert {variant["signature"]["max_norm"] for variant in kernels["_prepare"]} == {"fp64"}
    for variant in kernels["_prepare"]:  # programs run in order in the interpreter, which so hides races
        assert any(name.startswith(("BAR", "s_barrier")) for name in variant["instructions"]), variant

    # Other sizes, counts and hyperparameters compile nothing, and add no launch.
    few, many = report["launches"]
    assert report["recompiled"] == 0
    assert few == many
    assert {stream for _, stream in few} == {STREAM}


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        ("sm_90", "float16"),
        pytest.param("sm_90", "bfloat16", marks=pytest.mark.thorough),
        pytest.param("sm_100", "float16", marks=pytest.mark.thorough),
        pytest.param("sm_100", "bfloat16", marks=pytest.mark.thorough),
    ],
)
def test_every_tma_configuration(gpu, dtype):
    report = report_of("tests.support.compile_tma", gpu, dtype)
    assert report.keys() == TMA_ROOM.keys()
    for name, found in report.items():
        assert len(found["variants"]) == 4, name  # general products compile nothing more
        for variant in found["variants"]:
            check_tma_product(variant, gpu)
        # Of the 64 squares, 36 are on or below the diagonal, and wide tiles compute 4 more.
        assert found["flops"] == [(40 if "wide" in name else 36) / 64, 1], name


def check_tma_product(variant, gpu):
    from fused_optim_kernels.triton.tma_product import CONFIGURATIONS

    compiled_as = variant["constants"]["TILE_WIDTH"], variant["warps"], variant["constants"]["PERSISTENT"]
    (name,) = (
        name
        for name, one in CONFIGURATIONS.items()
        if (one.width, one.warps, one.is_persistent) == compiled_as
    )
    kibibytes, programs = TMA_ROOM[name]
    assert variant["spills"] == 0, variant
    assert variant["shared"] <= min(GPUS[gpu], kibibytes) * 1024, variant
    # Each stage holds a tile of both operands, unless the compiler has failed to pipeline the loads.
    width, _, stages, _ = CONFIGURATIONS[name]
    assert variant["shared"] >= stages * (128 + width) * 64 * 2, variant
    instructions = " ".join(variant["instructions"])
    assert all(wanted in instructions for wanted in ("UTMALDG", "UTMASTG", TENSOR_CORES[gpu])), variant
    if gpu == "sm_90":
        check_on_hopper(variant, programs)


def check_on_hopper(variant, programs):
    assert programs_on_a_multiprocessor(variant) >= programs, variant
    if "bf16" in variant["signature"]["out"]:
        assert any(name.startswith("F2FP.BF16") for name in variant["instructions"]), variant


def programs_on_a_multiprocessor(variant):
    """Of an H100, which gives out registers in eights, and keeps 1 KiB of shared memory a program."""
    registers = -(-variant["registers"] // 8) * 8 * 32 * variant["warps"]
    return min(65536 // registers, 228 * 1024 // (variant["shared"] + 1024))


def check_vectors(variant, gpu):
    """The widest operands move 16 bytes at a time, and a misaligned gradient slows only itself."""
    kind, stored = variant["constants"]["PASS"], variant["constants"]["stored"]
    width = max(BYTES[dtype] for dtype in stored.values())
    widest = {operand for operand, dtype in stored.items() if BYTES[dtype] == width}
    read = widest if kind == "APPLY" else widest - {"MATRIX"}
    vectors = 8 * width // 16  # a thread has 8 elements of each operand
    # The loop is compiled twice: for an aligned gradient, and for any.
    copies = 2 if "GRAD" in stored else 1
    loads = vectors * (copies * len(read) - ("GRAD" in read))
    stores = vectors * copies * len(widest & WRITTEN.get(kind, {"STATE0", "MATRIX"}))

    names = ("global_load_dwordx4", "global_store_dwordx4") if gpu == "gfx942" else ("LDG.E.128", "STG.E.128")
    found = [variant["instructions"].get(name, 0) for name in names]
    assert found[0] >= loads, variant
    assert found[1] >= stores, variant
    if kind in ("ADAMW", "RULE") and gpu != "gfx942":  # where misaligned vectors are allowed
        # More would mean a false alignment hint, which faults on a GPU.
        assert found == [loads, stores], variant


def check_product(variant, gpu):
    instructions, is_narrow = " ".join(variant["instructions"]), variant["signature"]["out"] != "*fp32"
    if gpu == "gfx942":
        assert variant["carries_tiles"], variant
        assert "v_mfma" in instructions, variant  # it has exact float32 ones too
    else:
        assert "LDGSTS" in instructions, variant
        assert ("MMA" in instructions) == (TENSOR_CORES[gpu] in instructions) == is_narrow, variant
