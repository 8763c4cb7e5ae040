import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.qualify import cases, contenders, rows
from bench.qualify.__main__ import GPU_TESTS, is_qualified
from bench.qualify.cases import Case, Rival
from bench.qualify.worker import Failure, Worker
from tests.support import peers, tiers
from tests.support.operations import Operations
from tests.support.reference import JORDAN, newton_schulz, relative_error
from tests.support.targets import CPU

pytestmark = pytest.mark.e2e


@pytest.mark.thorough
def test_the_gpu_qualification_runs_at_toy_size(tmp_path):
    command = [sys.executable, "-m", "bench.qualify", "--toy", "--json", tmp_path / "report.json"]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tests"] == "passed"
    timed = {row["against"] for row in report["rows"] if row["ratio"]}
    assert timed >= {"copy bandwidth", "torch fused", "torch.optim.Muon", "compiled, batched"}
    assert "compiled, batched, Gram form" in timed
    assert all(row["against"] in run.stdout for row in report["rows"])


def collected(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True
    )
    return {line for line in run.stdout.splitlines() if "::" in line}


def test_the_qualification_selects_the_tests_that_need_a_gpu_and_no_others():
    selected = collected(*GPU_TESTS)
    assert collected("tests/planning/test_cuda_graphs.py", "tests/state/test_offload.py") <= selected
    for wanted in (
        "test_a_step_runs_on_the_current_stream",
        "test_each_tensor_is_updated_on_its_own_device",
        "waits_for_a_gpu",
        "test_the_real_timer_times_the_methods",
        "tests/backward/test_steps.py::test_it_has_the_bits_of_the_ordinary_step",
        "tests/project/test_check.py",
        "tests/kernels/test_passes.py",
        "tests/kernels/test_product.py",
        "tests/algorithms/test_muon.py",
    ):
        assert any(wanted in test for test in selected), wanted
    for unwanted in (
        "cpu-cpu",
        "eager-cpu",
        "tests/cuda/",
        "tests/distributed/",
        "tests/groups/test_routing",
    ):
        assert not any(unwanted in test for test in selected), unwanted


def test_plain_pytest_collects_the_whole_quick_tier_and_no_trainer():
    """CI runs plain pytest and then `-m "not quick"`, so a quick test that the first misses never runs."""
    program = "import pytest, sys; pytest.main(['--collect-only', '-q']); print(*sys.modules)"
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    *lines, modules = printed.splitlines()
    assert {line for line in lines if "::" in line} == collected("-m", "quick", "tests")
    assert not {"transformers", "accelerate", "peft", "lightning"} & set(modules.split())


@pytest.mark.parametrize("period", [*tiers.SAMPLED_TIERS.values(), tiers.THOROUGH_PERIOD])
def test_consecutive_commits_run_every_slow_case(period):
    for count, first in itertools.product(range(1, 40), range(40)):
        turns = [set(tiers.resting(range(count), first + later, period)) for later in range(period)]
        assert not set.intersection(*turns)
        assert all(count - len(left_out) < count / period + 1 for left_out in turns)


@pytest.mark.parametrize(("ratio", "verdict"), [(2.1, "met"), (1.9, "missed"), (None, "unmeasured")])
def test_only_a_target_that_was_measured_and_met_passes(ratio, verdict):
    assert rows.verdict({"ratio": ratio, "target": 2.0}) == verdict
    report = {"tests": "passed", "rows": [{"verdict": verdict}, {"verdict": None}]}
    assert is_qualified(report) == (verdict == "met")


def test_every_muon_case_must_be_ahead_of_gram_newton_schulz():
    muons = [case for case in cases.all_cases(toy=False) if case.name.startswith("Muon")]
    for case in muons:
        assert {rival.at_least for rival in case.rivals if rival.package == "gram_newton_schulz"} == {1.0}
    assert {min(shape) for case in muons if "LoRA" in case.name for shape in case.shapes} == {16, 64}


def raising_later(params):
    calls = itertools.count()
    return lambda: 1 / (2 - next(calls))


def crashing(params):
    return lambda: os._exit(7)


def test_a_peer_that_fails_or_is_missing_is_a_row_and_no_deadline_drops_a_target():
    rivals = [
        Rival("optional", contenders.torch_adamw),
        Rival("sound", contenders.torch_adamw, 1e-9),
        Rival("raises", raising_later, 1.0),
        Rival("crashes", crashing, 1.0),
        Rival("missing", crashing, 1.0, package="no_such_package"),
    ]
    case = Case("toy", [(4, 4)], torch.float32, contenders.our_adamw, rivals)
    with Worker() as worker:
        found = list(rows.measure([case], torch.device("cpu"), 1.0, deadline=0, worker=worker))
        worker._patience = 0.1
        with pytest.raises(Failure, match="no answer"):
            worker.call(time.sleep, 60)
    assert [(row["against"], rows.verdict(row), row["note"]) for row in found] == [
        ("sound", "met", ""),
        ("raises", "unmeasured", "failed: ZeroDivisionError: division by zero"),
        ("crashes", "unmeasured", "failed: the process ended with 7"),
        ("missing", "unmeasured", "not installed"),
        ("optional", None, "out of time"),
    ]


def change_by(build):
    torch.manual_seed(0)
    param = CPU.param(2, 48, 16)
    start = param.detach().clone()
    build([param])()
    return param.detach() - start


def writing_back(build):
    """A batched rival steps a copy. It must compile whole, as it will on a GPU."""

    def built(params):
        def wrap(update):
            update = torch.compile(update, backend="eager", fullgraph=True)
            return lambda weights, *rest: (update(weights, *rest), params[0].data.copy_(weights))

        return build(params, wrap)

    return built


@pytest.mark.parametrize(
    "build",
    [
        contenders.torch_muon,
        writing_back(contenders.compiled_muon),
        writing_back(contenders.compiled_gram_muon),
    ],
    ids=["torch", "batched", "gram"],
)
def test_the_rivals_do_the_work_of_our_muon(build):
    assert relative_error(change_by(build), change_by(contenders.our_muon)) < 0.06  # bfloat16


@pytest.mark.parametrize(("shape", "products"), [((16, 64), 18), ((64, 16), 18), ((32, 32), 15)])
def test_the_gram_rival_takes_five_steps_in_the_peers_number_of_products(shape, products):
    matrices = torch.randn(2, *shape)
    with Operations() as operations:
        found = contenders.gram_iteration(matrices)
    expected = torch.stack([newton_schulz(matrix.double(), [JORDAN] * 5) for matrix in matrices])
    assert relative_error(found, expected) < 0.01  # float16
    assert sum(count for name, count in operations.counts.items() if "bmm" in str(name)) == products


@pytest.mark.parametrize(
    ("package", "build", "stance"),
    [
        ("gram_newton_schulz", writing_back(contenders.batched_gram_muon), "default"),
        ("gram_newton_schulz", contenders.gram_muon, "force_eager"),
        ("emerging_optimizers.orthogonalized_optimizers", contenders.emerging_muon, "force_eager"),
    ],
    ids=["batched gram", "gram", "emerging"],
)
def test_the_real_peers_take_our_calls_and_orthogonalise(package, build, stance):
    """Their coefficients and scales are their own. A gradient's own cosine to its polar factor is 0.96."""
    peers.import_peer(package)
    with mock.patch("torch.cuda.is_available", return_value=False), torch.compiler.set_stance(stance):
        change = change_by(build)
    torch.manual_seed(0)
    param = CPU.param(2, 48, 16)
    left, _, right = torch.linalg.svd(param.grad, full_matrices=False)
    update = change + 1e-4 * param.detach()  # without the weight decay
    assert torch.cosine_similarity(update.flatten(), -(left @ right).flatten(), dim=0) > 0.98


def test_emerging_optimizers_gets_its_symmetric_kernel():
    module = peers.emerging_optimizers()
    with mock.patch.object(module, "Muon", autospec=True) as muon:
        contenders.emerging_muon([CPU.param(4, 4)])
    assert muon.call_args.kwargs["use_syrk"]


def test_the_real_flashoptim_takes_our_call_and_keeps_32_bits_of_each_weight():
    pytest.importorskip("flashoptim")
    with mock.patch("torch.cuda.is_available", return_value=True):  # its constructor asks, and needs none
        step = contenders.flashoptim_adamw([CPU.param(4, 4, dtype=torch.bfloat16)])
    assert step.__self__.defaults["master_bytewidth"] == 4
    assert step.__self__.defaults["quantize"]
