import importlib
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer

from tests.support import fine_tuning

pytestmark = pytest.mark.e2e

EXAMPLES = Path(__file__).parents[2] / "examples"
SAVE_OPTIMIZER = Trainer._save_optimizer_and_scheduler


def run(script, *arguments, ranks=None):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, EXAMPLES / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def losses(script, folder, ranks):
    """Goes on from the checkpoint of step 4, if there is one."""
    for step in (8, 12):
        shutil.rmtree(folder / f"step-{step:08}", ignore_errors=True)
    printed = run(script, "--checkpoints", folder, "--steps=12", "--save-every=4", ranks=ranks)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", printed)}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs no GPU, or four")
def test_the_moe_example_learns_and_resumes(tmp_path):
    unbroken = losses("train_moe.py", tmp_path, 4)
    assert unbroken[12] < unbroken[4] < 5.5  # ln 256 is 5.55
    assert losses("train_moe.py", tmp_path, 4) == {step: unbroken[step] for step in (8, 12)}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs no GPU, or two")
@pytest.mark.thorough
def test_t5_pretrains_and_resumes_sharded_or_alone(tmp_path):
    unbroken = losses("pretrain_t5.py", tmp_path, 2)
    assert unbroken[12] < unbroken[4] < 6  # ln 384 is 5.95
    rest = {step: unbroken[step] for step in (8, 12)}
    assert losses("pretrain_t5.py", tmp_path, 2) == rest
    assert losses("pretrain_t5.py", tmp_path, None) == pytest.approx(
        rest, rel=0.01
    )  # bfloat16 sums otherwise


@pytest.mark.parametrize(
    ("preset", "vocabulary", "millions"),
    [("tiny", 384, 0.3), ("mini", 32100, 16), ("small", 32100, 60), ("base", 32100, 220)],
)
def test_t5s_presets_have_their_sizes(example, preset, vocabulary, millions):
    with torch.device("meta"):
        model = example("pretrain_t5").build_model(preset, vocabulary)
    assert model.num_parameters() / 1e6 == pytest.approx(millions, rel=0.03, abs=0.05)


@pytest.mark.parametrize("length", [8, 64, 512])
def test_the_target_fills_the_inputs_gaps(example, length):
    tokens, sentinels = torch.arange(1, length + 1), -torch.arange(1, 101)
    inputs, targets = example("span_corruption").corrupt(tokens, sentinels, 0, torch.Generator())
    spans, restored = {}, []
    for token in targets[:-1].tolist():
        spans.setdefault(token, []) if token < 0 else spans[min(spans)].append(token)
    for token in inputs[:-1].tolist():
        restored += spans.pop(token) if token < 0 else [token]
    assert (restored, spans, inputs[-1], targets[-1]) == (tokens.tolist(), {}, 0, 0)
    assert (targets > 0).sum() == round(0.15 * length)


@pytest.mark.parametrize(
    "how",
    [pytest.param([], marks=pytest.mark.thorough), ["--lora", "--optimizer=muon", "--lr=0.03"]],
    ids=["fully", "lora"],
)
def test_t5_small_is_fine_tuned(tmp_path, example, how):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(example("finetune_t5").MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the model from the Hugging Face Hub: {error}")
    printed = run("finetune_t5.py", "--output", tmp_path, "--steps=8", "--batch=8", *how)
    before, after = map(float, re.search(r"loss: ([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < 0.7 * before
    shutil.rmtree(tmp_path)  # 700 MB


def fine_tune(capsys, *arguments):
    fine_tuning.example().main(list(map(str, arguments)))
    return tuple(
        map(float, re.search(r"loss: ([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups())
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_model_in_a_folder_is_fine_tuned_and_resumes_to_the_same_bits(tmp_path, capsys, optimizer):
    arguments = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=8", "--save-every=4", "--lr=0.01"]
    arguments += ["--optimizer", optimizer]
    before, after = fine_tune(capsys, *arguments, "--output", tmp_path / "unbroken")
    assert after < 0.9 * before

    with mock.patch.object(Trainer, "_save_optimizer_and_scheduler", autospec=True) as save:
        calls = iter([SAVE_OPTIMIZER, mock.Mock(side_effect=KeyboardInterrupt)])
        save.side_effect = lambda *given: next(calls)(*given)
        with pytest.raises(KeyboardInterrupt):  # in the middle of the second save
            fine_tune(capsys, *arguments)
    with pytest.raises(SystemExit, match=r"another --lr: 0\.01, and not 0\.02"):
        fine_tune(capsys, *arguments, "--lr=0.02")
    fine_tuning.example().main(arguments)
    assert "checkpoint-4" in capsys.readouterr().out
    results = [(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("unbroken", "run")]
    assert results[0] == results[1]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")


@pytest.mark.parametrize(
    ("mine", "after_a_run"),
    [
        ("checkpoint-500/mine.txt", False),
        ("checkpoint-500/mine.txt", True),
        ("checkpoint-best/trainer_state.json", True),
        ("model/config.json", False),
        ("settings.json", False),
    ],
)
def test_fine_tuning_refuses_an_output_with_files_that_it_did_not_write(tmp_path, capsys, mine, after_a_run):
    arguments = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=2"]
    if after_a_run:
        fine_tune(capsys, *arguments)
    write(tmp_path / "run" / mine)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit, match=rf"did not write \S*{Path(mine).parts[0]}\. Move it"):
        fine_tune(capsys, *arguments)
    assert files_in(tmp_path) == before


def test_fine_tuning_deletes_only_its_own_earlier_checkpoints(tmp_path, capsys):
    arguments, output = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=4"], tmp_path / "run"

    def save_while_the_user_adds_files(trainer, folder):
        SAVE_OPTIMIZER(trainer, folder)
        if trainer.state.global_step == 2:
            shutil.copytree(output / "checkpoint-1", output / "checkpoint-100")
            write(output / "checkpoint-1/mine.txt")

    with mock.patch.object(Trainer, "_save_optimizer_and_scheduler", save_while_the_user_adds_files):
        fine_tune(capsys, *arguments, "--save-every=1")
    assert {path.name for path in output.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in (1, 4, 100)}
    assert {path.parent.name for path in output.glob("*/optimizer.pt")} == {"checkpoint-4", "checkpoint-100"}
    assert (output / "checkpoint-1/mine.txt").read_text() == "mine"


@pytest.mark.parametrize("source", ["run/model", "run/checkpoint-2", "tiny/../run/model"])
def test_fine_tuning_refuses_to_overwrite_the_model_that_it_starts_from(tmp_path, capsys, source):
    arguments = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=2"]
    fine_tune(capsys, *arguments)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit, match="would overwrite --model"):
        fine_tune(capsys, *arguments, "--model", tmp_path / source)
    assert files_in(tmp_path) == before


def test_a_finished_run_takes_no_more_steps(tmp_path, capsys):
    arguments = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=3", "--lr=0.01"]
    first, before = fine_tune(capsys, *arguments), files_in(tmp_path)
    assert fine_tune(capsys, *arguments) == first
    assert files_in(tmp_path) == before
    shutil.rmtree(tmp_path / "run/model")  # as if it was interrupted after its last checkpoint
    assert fine_tune(capsys, *arguments) == first
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--output=text.txt", "must be a folder, but text.txt is a file"),
        ("--output=text.txt/run", "must be a folder, but text.txt is a file"),
        ("--model=./nope", "./nope does not exist"),
        ("--model=notes", "config.json. Did you mean notes/model"),
    ],
)
def test_fine_tuning_names_what_is_wrong_with_a_path(tmp_path, monkeypatch, argument, message):
    arguments = fine_tuning.tiny_model_and_text(tmp_path)
    write(tmp_path / "notes/model/config.json")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        fine_tuning.example().main([*arguments, argument])


def test_a_resume_does_not_report_a_tied_head_as_missing(tmp_path, capsys):
    arguments = [*fine_tuning.tiny_model_and_text(tmp_path), "--steps=2", "--save-every=1"]
    config = LlamaConfig.from_pretrained(tmp_path / "tiny", tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    with mock.patch.object(Trainer, "_save_optimizer_and_scheduler", autospec=True) as save:
        calls = iter([SAVE_OPTIMIZER, mock.Mock(side_effect=KeyboardInterrupt)])
        save.side_effect = lambda *given: next(calls)(*given)
        with pytest.raises(KeyboardInterrupt):
            fine_tune(capsys, *arguments)
    with mock.patch.object(logging.getLogger("transformers.trainer"), "callHandlers") as shown:
        fine_tune(capsys, *arguments)
    assert not any("missing keys" in call.args[0].getMessage() for call in shown.call_args_list)


@pytest.mark.parametrize(
    ("text", "message"), [(b"the cat", "has 2 tokens, but needs 16"), (b"caf\xe9", "cannot be read as UTF-8")]
)
def test_fine_tuning_names_what_is_wrong_with_the_text(tmp_path, text, message):
    arguments = fine_tuning.tiny_model_and_text(tmp_path)
    (tmp_path / "text.txt").write_bytes(text)
    with pytest.raises(SystemExit, match=message):
        fine_tuning.example().main(arguments)


def test_smollm2_learns_in_its_own_bfloat16(tmp_path, capsys):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(fine_tuning.example().MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the model from the Hugging Face Hub: {error}")
    (tmp_path / "text.txt").write_text("Zorblax the quindle frobnicates every grue at dawn. " * 12)
    sizes = ["--steps=4", "--batch=1", "--length=32"]
    before, after = fine_tune(capsys, "--text", tmp_path / "text.txt", "--output", tmp_path / "run", *sizes)
    assert after < 0.9 * before
    shutil.rmtree(tmp_path)  # 1 GB
