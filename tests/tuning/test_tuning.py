import json
import logging
import os
import re
import shutil
import sys
from unittest import mock

import pytest
import torch

from fused_optim.tuning import modes, progress, tuner

pytest.importorskip("triton")

from fused_optim import AdamW, Muon
from fused_optim.__main__ import main
from fused_optim.check.cases import CASES, methods_to_check
from fused_optim_kernels.triton import methods
from tests.support import reference
from tests.support.targets import HAS_GPU, Target
from tests.support.timers import favouring, new_process

TRITON = Target("triton", "cuda" if HAS_GPU else "cpu")
DEFAULT, WINNER, OTHER = "on-chip", "plain/blas/blas", "gram/blas/blas"

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("error::UserWarning")]


def optimizer_of(*shapes, **options):
    torch.manual_seed(0)
    params = [TRITON.param(*shape) for shape in shapes or [(16, 48)]]
    return Muon(params, **options, backend="triton")


def stepped(*shapes, **options):
    optimizer = optimizer_of(*shapes, **options)
    optimizer.step()
    return optimizer.param_groups[0]["params"][0].detach()


@pytest.fixture
def cached(tmp_path):
    """The file of a run that chose `WINNER`."""
    with new_process(tmp_path, favouring(WINNER)):
        stepped()
    (file,) = tmp_path.glob("*/*")
    return file


def test_the_fastest_method_runs_and_each_class_is_timed_once(tmp_path):
    with new_process(tmp_path, favouring(WINNER)) as (timed, used):
        optimizer = optimizer_of((16, 48), (2, 10, 40), max_workspace_bytes=0)
        optimizer.step()
        assert len(timed) == 4 * len(set(timed)) == 4 * 4
        optimizer.max_workspace_bytes = 2**20  # a new plan
        optimizer.step()
        stepped()
        assert (len(timed), used) == (4 * 4, [WINNER] * 5)


def test_only_the_best_symmetric_kernel_is_timed_with_other_forms_and_general_kernels(tmp_path):
    def seconds_of(method):
        form, symmetric, general = method.split("/")
        return 10.0 - 4 * (symmetric == "tma-persistent") - 2 * (form == "plain") - (general == symmetric)

    with (
        new_process(tmp_path, seconds_of) as (timed, used),
        mock.patch.object(methods, "target_of", return_value=methods.Target("cuda", 90, 32)),
        mock.patch.dict(methods.PRODUCT_KERNELS, dict.fromkeys(methods.PRODUCT_KERNELS, lambda product: [])),
    ):
        stepped((128, 144))
    kernels = ["tile64", "tma", "tma-persistent", "tile128", "blas"]
    assert timed[::4] == [
        *(f"gram/{kernel}/blas" for kernel in kernels),
        "plain/tma-persistent/blas",
        "gram/tma-persistent/tma-persistent",
        "plain/tma-persistent/tma-persistent",
        "plain/blas/blas",
    ]
    assert used == ["plain/tma-persistent/tma-persistent"]


def test_progress_is_shown_every_few_seconds_and_not_when_the_cache_answers(tmp_path, caplog):
    with (
        new_process(tmp_path, favouring(WINNER)) as (timed, _),
        mock.patch.object(progress, "time", mock.Mock(monotonic=lambda: 0.4 * len(timed))),
    ):
        stepped((16, 32), (16, 48))
    heading, *lines = caplog.messages
    assert "compiling and timing Muon's kernels" in heading
    assert [line.removeprefix("fused_optim: tuning ") for line in lines] == [
        f"shape 1 of 2, 16x32 float16 with ns_steps=5: {DEFAULT}, then about 3 more methods",
        f"shape 1 of 2, 16x32 float16 with ns_steps=5: {WINNER}, then about 0 more methods",
        f"shape 2 of 2, 16x48 float16 with ns_steps=5: {OTHER}, then about 1 more methods",
    ]
    caplog.clear()
    with new_process(tmp_path, None):
        stepped((16, 32), (16, 48))
    assert not caplog.messages


def test_progress_can_be_silenced(tmp_path, caplog):
    with new_process(tmp_path, favouring(WINNER)), caplog.at_level(logging.ERROR, "fused_optim"):
        caplog.handler.setLevel(logging.NOTSET)
        stepped()
    assert not caplog.messages


def test_progress_reaches_stderr_where_logging_is_not_set_up(tmp_path, capsys):
    with new_process(tmp_path, favouring(WINNER)), mock.patch.object(logging.root, "handlers", []):
        stepped()
    assert "tuning shape 1 of 1, 16x48" in capsys.readouterr().err


def test_only_the_first_rank_to_tune_shows_progress(tmp_path, caplog):
    world, spoke = mock.Mock(get_group_store=mock.Mock(return_value=torch.distributed.HashStore())), []
    for rank in (2, 0, 1):
        dist = mock.Mock(get_rank=mock.Mock(return_value=rank), group=mock.Mock(WORLD=world))
        with new_process(tmp_path / str(rank), favouring(WINNER)), mock.patch.object(modes, "dist", dist):
            stepped()
        spoke.append(bool(caplog.messages))
        caplog.clear()
    assert spoke == [True, False, False]


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_check_covers_every_kernel_that_tuning_could_choose(capability):
    backend, sizes = TRITON.kernels(), (16, 64, 128, 512, 768, 1024, 2048, 4096, 16384)
    with mock.patch.object(methods, "target_of", return_value=methods.Target("cuda", capability, 32)):
        batches = [torch.empty(0, rows, columns, dtype=torch.float16) for rows in sizes for columns in sizes]
        offered = {kernel for batch in batches for method in backend.methods(batch) for kernel in method[1:]}
        checked = [method.symmetric for method in methods_to_check(backend, torch.device("cpu"))]
    assert sorted(checked) == sorted(offered)


def test_a_gain_within_the_noise_keeps_the_default(tmp_path):
    with new_process(tmp_path, lambda method: 1.0 if method == DEFAULT else 0.98) as (_, used):
        stepped()
    assert used == [DEFAULT]


def test_timing_leaves_no_trace_in_the_update_or_the_random_numbers(tmp_path):
    def timer(run, device):
        run()
        return favouring(WINNER)(run.name)

    with new_process(tmp_path, None), mock.patch.dict(tuner.TIMERS, cpu=timer, cuda=timer):
        optimizer = optimizer_of((10, 40), lr=1, weight_decay=0, ns_steps=2)  # padded
        (param,) = optimizer.param_groups[0]["params"]
        before, generator = param.detach().clone(), torch.get_rng_state()
        optimizer.step()
    expected = reference.newton_schulz(param.grad.cpu(), [reference.JORDAN] * 2)
    assert reference.relative_error(before - param.detach(), expected) < 0.004
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("mode", ["on", "pinned", " Pinned\n"])
def test_a_later_run_repeats_the_choice_without_timing(tmp_path, mode):
    with new_process(tmp_path / "first", favouring(WINNER)):
        first = stepped()
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    with new_process(tmp_path / "copy", favouring(OTHER), mode) as (timed, used):
        assert torch.equal(stepped(), first)
    assert (timed, used) == ([], [WINNER])


@pytest.mark.parametrize("change", [{"ns_steps": 4}, {"ns_dtype": torch.float32}, "version"])
def test_a_choice_serves_no_other_class_or_version(tmp_path, cached, change):
    version = "0.1" if change == "version" else torch.__version__
    with (
        new_process(tmp_path, favouring(OTHER)) as (_, used),
        mock.patch.object(torch, "__version__", version),
    ):
        stepped(**({} if change == "version" else change))
    assert used == [OTHER]
    assert json.loads(cached.read_text())["method"] == WINNER


def test_a_pinned_run_without_the_choice_is_refused_with_nothing_changed(tmp_path, cached):
    with new_process(tmp_path, favouring(WINNER), "pinned") as (timed, used):
        optimizer = optimizer_of((16, 48), (32, 48))
        before = [param.detach().clone() for param in optimizer.param_groups[0]["params"]]
        with pytest.raises(RuntimeError, match="pinned, but there is no choice for 32x48 float16"):
            optimizer.step()
    assert timed == used == []
    assert all(map(torch.equal, optimizer.param_groups[0]["params"], before))


@pytest.mark.parametrize("mode", ["off", "0", "False"])
def test_off_means_the_default_whatever_is_cached(tmp_path, cached, mode):
    with new_process(tmp_path, favouring(WINNER), mode) as (timed, used):
        stepped()
    assert (timed, used) == ([], [DEFAULT])


@pytest.mark.parametrize(("mode", "expected"), [("on", DEFAULT), ("pinned", WINNER)])
def test_deterministic_algorithms_turn_it_off_even_between_steps(tmp_path, cached, mode, expected):
    with new_process(tmp_path, favouring(OTHER), mode) as (timed, used):
        optimizer = optimizer_of()
        optimizer.step()
        torch.use_deterministic_algorithms(True)
        try:
            optimizer.step()
        finally:
            torch.use_deterministic_algorithms(False)
    assert (timed, used) == ([], [WINNER, expected])


def test_an_unknown_mode_is_refused(tmp_path):
    with (
        new_process(tmp_path, favouring(WINNER), "pined"),
        pytest.raises(ValueError, match=r"FUSED_OPTIM_TUNING must be .* Did you mean 'pinned'"),
    ):
        stepped()


def test_without_a_choice_nothing_is_timed_or_written(tmp_path):
    with new_process(tmp_path, favouring(WINNER)) as (timed, _):
        AdamW([TRITON.param(16, 48)], backend="triton").step()
        Muon([TRITON.param(16, 48)], backend="eager").step()
        stepped(ns_steps=0)
    assert timed == list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("each", "counts"), [(10, [2, 2, 1]), (30, [1, 1, 0])])
def test_timing_stops_at_the_limits_for_a_class_and_a_plan(tmp_path, each, counts):
    with (
        new_process(tmp_path, favouring(WINNER)) as (timed, used),
        mock.patch.object(tuner, "time", mock.Mock(monotonic=lambda: each * len(timed))),
        pytest.warns(UserWarning, match="ran out of time at 16x32") as warnings,
    ):
        stepped((16, 32), (16, 48), (16, 64))
    files = sorted(tmp_path.glob("*/*"))
    assert [len(json.loads(file.read_text())["seconds"]) for file in files] == counts
    assert (used, [warning.category for warning in warnings].count(UserWarning)) == ([DEFAULT] * 3, 1)


def test_a_method_that_cannot_be_built_is_left_out_with_a_warning(tmp_path):
    with (
        new_process(tmp_path, favouring(WINNER)) as (_, used),
        mock.patch.object(methods.on_chip, "iteration", side_effect=MemoryError("out of shared memory")),
        pytest.warns(UserWarning, match="leaves out the method on-chip, .*out of shared memory"),
    ):
        stepped()
    assert used == [WINNER]


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:100],
        lambda text: b"\xff\x00\x80" * 9,
        lambda text: b"[" * 100_000,
        lambda text: b"[]",
        lambda text: b'{"BLOCK": 128}',
        edited(platform={"device": "another GPU"}),
        edited(shape="16x64 float16 with ns_steps=5"),
        edited(method="gram/tma/tma"),
        edited(method=[WINNER]),
        edited(seconds={WINNER: "fast"}),
    ],
)
def test_damaged_or_foreign_files_are_replaced_with_one_warning(tmp_path, damage):
    shapes = (16, 48), (16, 32)
    with new_process(tmp_path, favouring(WINNER)):
        stepped(*shapes, ns_steps=1)
    for file in tmp_path.glob("*/*"):
        file.write_bytes(damage(file.read_bytes()))
    with (
        new_process(tmp_path, favouring(OTHER)) as (_, used),
        pytest.warns(UserWarning, match=f"Ignoring the tuning file {re.escape(str(tmp_path))}") as warnings,
    ):
        stepped(*shapes, ns_steps=1)
    assert (used, len(warnings)) == ([OTHER] * 2, 1)
    assert [json.loads(file.read_text())["method"] for file in tmp_path.glob("*/*")] == [OTHER] * 2


def test_a_file_edited_on_another_system_pins_its_method(tmp_path, cached):
    text = cached.read_text().replace(f'"method": "{WINNER}"', f'"method": "{OTHER}"')
    cached.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with new_process(tmp_path, None, "pinned") as (_, used):
        stepped()
    assert used == [OTHER]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with new_process(tmp_path / "file" / "folder", favouring(WINNER)) as (timed, used):
        with pytest.warns(UserWarning, match="cannot be written") as warnings:
            stepped((16, 48), (16, 32))
        timed.clear()
        stepped()
    assert (len(warnings), timed, used) == (1, [], [WINNER] * 3)


@pytest.mark.parametrize("mode", ["on", "pinned"])
def test_check_shows_its_own_choices_and_the_cached_ones(tmp_path, cached, capsys, mode):
    cached.with_name("damaged.json").write_text("{")
    device = torch.empty(0, device=TRITON.device).device
    with (
        new_process(tmp_path, favouring(OTHER), mode),
        mock.patch.object(sys, "argv", ["fused_optim", "check"]),
        mock.patch("fused_optim.check._targets", return_value=[(device, "triton")]),
        mock.patch("fused_optim.check.methods_to_check", return_value=[]),
        mock.patch("fused_optim.check.CASES", [case for case in CASES if case.name.startswith("Muon")][-1:]),
    ):
        main()
        assert os.environ["FUSED_OPTIM_TUNING"] == mode
    printed = capsys.readouterr().out
    assert f"16x48 float16 with ns_steps=5: {WINNER} (cached, 1 ms against 2 for on-chip)" in printed
    assert all(text in printed for text in (f"GPUs is {mode}", str(cached.parent), "damaged.json: unusable"))
    own = f"{OTHER} (measured, 1 ms" if mode == "on" else "on-chip (tuning is off)"
    assert f"32x80 float16 with ns_steps=5: {own}" in printed


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_the_real_timer_times_the_methods(tmp_path):
    real = tuner.TIMERS["cuda"]
    with new_process(tmp_path, None), mock.patch.dict(tuner.TIMERS, cuda=real):
        stepped((4, 256, 512))
    (file,) = tmp_path.glob("*/*")
    seconds = json.loads(file.read_text())["seconds"]
    assert len(seconds) > 1
    assert all(1e-6 < one < 1 for one in seconds.values())
