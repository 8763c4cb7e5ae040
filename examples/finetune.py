"""Fine-tunes a pretrained causal language model on your text, in the dtype that the model was saved in.

    python examples/finetune.py --text notes.txt --output runs/notes

When run again, it goes on from its last checkpoint. The result is saved in the output's `model` folder.
"""

import argparse
import functools
import hashlib
import json
import logging
import math
from pathlib import Path

import torch
import transformers

from fused_optim import use_in_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 2e-5
MOST_HELD_OUT = 32  # sequences
RUN_SETTINGS = ("model", "optimizer", "lr", "steps", "batch", "length")
# What Trainer puts in a checkpoint. It writes the first one last, so a save that was cut off lacks that.
CHECKPOINT_FILES = [
    "trainer_state.json",
    "training_args.bin",
    "config.json",
    "generation_config.json",
    "optimizer.pt",
    "scheduler.pt",
    "rng_state.pth",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
]


def positive(kind):
    def positive_number(text):
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def parse_arguments(words=None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, count = parser.add_argument, positive(int)
    add("--text", type=Path, nargs="+", required=True, help="UTF-8 files, whose end is held out")
    add("--output", type=Path, required=True, help="a folder for checkpoints and the result")
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--optimizer", choices=("adamw", "muon"), default="adamw")
    add("--lr", type=positive(float), default=LEARNING_RATE, help="default: %(default)s")
    add("--steps", type=count, default=100, help="default: %(default)s")
    add("--batch", type=count, default=2, help="sequences in a step (default: %(default)s)")
    add("--length", type=count, default=128, help="tokens in a sequence (default: %(default)s)")
    add("--save-every", type=count, default=25, help="steps between checkpoints (default: %(default)s)")
    arguments = parser.parse_args(words)
    if arguments.length < 2:
        parser.error("--length must be at least 2: one token to read, and one to predict.")
    return arguments


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None


def split(tokens: list[int], length: int) -> tuple[list[dict], list[dict]]:
    """Returns the sequences to train on, and the last tenth or less to hold out."""
    rows = torch.tensor(tokens[: len(tokens) // length * length], dtype=torch.int64).view(-1, length)
    if len(rows) < 2:
        raise SystemExit(
            f"The text has {len(tokens)} tokens, but needs {2 * length}: one sequence to learn, and one to "
            "hold out. Give more text, or a lower --length."
        )
    sequences = [{"input_ids": row, "labels": row} for row in rows]
    held_out = min(MOST_HELD_OUT, max(1, len(rows) // 10))
    return sequences[:-held_out], sequences[-held_out:]


def check_model(name: str, output: Path) -> None:
    folder = Path(name)
    if not folder.exists():
        if folder.is_absolute() or name.startswith((".", "~")) or len(folder.parts) > 2:  # no name on the Hub
            raise SystemExit(f"--model {name} does not exist.")
        return
    if not (folder / "config.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model/config.json").is_file() else ""
        raise SystemExit(f"--model {name} is not a model's folder, which would have a config.json.{hint}")
    for written in (output / "model", *output.glob("checkpoint-*")):
        if folder.resolve() == written.resolve():
            raise SystemExit(f"--output {output} would overwrite --model {name}. Give another --output.")


def mark_of(checkpoint: Path) -> Path:
    """Returns the file that shows that this script made a checkpoint. A renamed copy lacks it."""
    return checkpoint / f"finetune-{checkpoint.name}"


def saved_settings(output: Path) -> dict | None:
    """Returns the settings of the run in this folder, or None if this script has not run there."""
    try:
        settings = json.loads((output / "settings.json").read_text())
    except (OSError, ValueError):
        return None
    return settings if isinstance(settings, dict) and settings.keys() == {*RUN_SETTINGS, "text"} else None


def check_output(output: Path) -> None:
    """Exits if the run could overwrite something that this script did not write."""
    nearest = next(path for path in (output, *output.parents) if path.exists())
    if not nearest.is_dir():
        raise SystemExit(f"--output must be a folder, but {nearest} is a file.")
    in_the_way = sorted(output.glob("checkpoint-*"))
    if saved_settings(output):
        in_the_way = [path for path in in_the_way if not mark_of(path).exists()]
    else:
        in_the_way += [output / "model", output / "settings.json"]
    for path in in_the_way:
        if path.is_file() or any(path.glob("*")):
            raise SystemExit(f"This script did not write {path}. Move it, or give another --output.")


class KeepLastCheckpoint(transformers.TrainerCallback):
    """Deletes this script's earlier checkpoints. Trainer's `save_total_limit` would delete anyone's."""

    def on_step_end(self, args, state, control, **_):
        if control.should_save:
            self.latest = Path(args.output_dir, f"checkpoint-{state.global_step}")
            self.latest.mkdir(exist_ok=True)
            mark_of(self.latest).touch()

    def on_save(self, args, state, control, **_):
        for folder in Path(args.output_dir).glob("checkpoint-*"):
            if folder == self.latest or not mark_of(folder).exists():
                continue
            for pattern in CHECKPOINT_FILES:
                for file in folder.glob(pattern):
                    file.unlink()
            if list(folder.iterdir()) == [mark_of(folder)]:
                mark_of(folder).unlink()
                folder.rmdir()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def last_checkpoint(arguments: argparse.Namespace, text: str) -> Path | None:
    """A checkpoint belongs to one run, so this exits if the settings are not that run's."""
    settings = {name: vars(arguments)[name] for name in RUN_SETTINGS}
    settings["text"] = hashlib.sha256(text.encode()).hexdigest()[:12]
    complete = [file.parent for file in arguments.output.glob("checkpoint-*/trainer_state.json")]
    if not complete:
        arguments.output.mkdir(parents=True, exist_ok=True)
        (arguments.output / "settings.json").write_text(json.dumps(settings))
        return None
    for name, saved in saved_settings(arguments.output).items():
        if saved != settings[name]:
            raise SystemExit(
                f"{arguments.output} holds a run with another --{name}: {saved}, and not {settings[name]}. "
                "Give the same to go on with it, or another --output."
            )
    return max(complete, key=step_of)


def hide_the_warning_of_tied_weights(model) -> None:
    """A checkpoint holds a tied weight once, and Trainer would report its other name as missing."""
    distinct = dict(model.named_parameters())
    tied = [name for name, _ in model.named_parameters(remove_duplicate=False) if name not in distinct]
    harmless = f"There were missing keys in the checkpoint model loaded: {tied}."
    logging.getLogger("transformers.trainer").addFilter(lambda record: record.getMessage() != harmless)


def multiply_in_float32(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """Gives what bfloat16 units give, which sum in float32. Most CPUs lack them, and emulate them slowly."""
    bias = None if layer.bias is None else layer.bias.float()
    return torch.nn.functional.linear(inputs.float(), layer.weight.float(), bias).to(inputs.dtype)


def make_trainer(model, tokens: list[int], arguments: argparse.Namespace) -> transformers.Trainer:
    training, held_out = split(tokens, arguments.length)
    settings = transformers.TrainingArguments(
        str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        per_device_eval_batch_size=arguments.batch,
        learning_rate=arguments.lr,
        warmup_steps=arguments.steps // 10,
        logging_steps=10,
        save_steps=arguments.save_every,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=False,
        report_to=[],
    )
    if settings.use_cpu and model.dtype == torch.bfloat16:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = functools.partial(multiply_in_float32, layer)
    return transformers.Trainer(
        model, settings, train_dataset=training, eval_dataset=held_out, callbacks=[KeepLastCheckpoint]
    )


def main(words=None) -> None:
    arguments = parse_arguments(words)
    check_model(arguments.model, arguments.output)
    check_output(arguments.output)
    text = "\n\n".join(map(read_text, arguments.text))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        # On a GPU, transformers would otherwise download kernels for the model's layers from the Hub.
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, use_kernels=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"--model {arguments.model} cannot be loaded: {error}") from None
    if model.dtype == torch.float16:  # its gradients would underflow without a loss scale
        print("This model is in float16, so it is trained in float32.")
        model.float()
    if arguments.length > (most := getattr(model.config, "max_position_embeddings", math.inf)):
        raise SystemExit(f"--length is {arguments.length}, but this model takes at most {most} tokens.")

    trainer = make_trainer(model, tokenizer(text, verbose=False)["input_ids"], arguments)
    use_in_trainer(trainer, optimizer_type=arguments.optimizer)

    checkpoint = last_checkpoint(arguments, text)
    print(f"{model.num_parameters():,} parameters in {model.dtype}, on {trainer.args.device}")
    before = trainer.evaluate()["eval_loss"]
    if checkpoint is None:
        trainer.train()
    elif step_of(checkpoint) < arguments.steps:
        print(f"Going on from {checkpoint}")
        hide_the_warning_of_tied_weights(model)
        trainer.train(resume_from_checkpoint=str(checkpoint))
    else:  # Trainer would take one more step
        print(f"This run has taken all its {arguments.steps} steps. Its result is that of {checkpoint}.")
        finished = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, use_kernels=False)
        model.load_state_dict(finished.state_dict())
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model(arguments.output / "model")
    tokenizer.save_pretrained(arguments.output / "model")
    print(f"held-out loss: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
