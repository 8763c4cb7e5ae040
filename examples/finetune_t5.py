"""Fine-tunes the pretrained google-t5/t5-small in Hugging Face's Trainer, fully or with LoRA.

    python examples/finetune_t5.py --output runs/dates
    python examples/finetune_t5.py --output runs/dates-lora --lora

Without --data, it learns to write dates as 2031-03-07. When run again, it goes on from its last checkpoint.
"""

import argparse
import datetime
import json
import random
from pathlib import Path

import peft
import torch
import transformers

from fused_optim import use_in_trainer

MODEL = "google-t5/t5-small"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a folder for checkpoints")
    parser.add_argument("--lora", action="store_true", help="train rank-8 adapters alone")
    parser.add_argument("--data", type=Path, help='JSON lines, each with an "input" and a "target"')
    parser.add_argument("--optimizer", choices=("adamw", "muon"), default="adamw")
    parser.add_argument("--lr", type=float, help="default: 5e-4, or 3e-3 with --lora")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16)
    return parser.parse_args()


def dates() -> list[dict[str, str]]:
    draw, styles = random.Random(0), ("%B %d, %Y", "%d %b %Y", "%A, %d %B %Y", "%d.%m.%Y")
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in draw.sample(range(36500), 2000)]
    return [{"input": f"date: {day:{draw.choice(styles)}}", "target": day.isoformat()} for day in days]


def read_pairs(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def main() -> None:
    arguments = parse_arguments()
    pairs = read_pairs(arguments.data) if arguments.data else dates()
    if len(pairs) < 2:
        raise SystemExit("--data needs at least two lines: one to learn, and one to hold out.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [tokenizer(pair["input"], text_target=pair["target"], truncation=True) for pair in pairs]
    held_out = min(64, max(1, len(examples) // 10))

    transformers.set_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    if arguments.lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, target_modules="all-linear")
        )
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            str(arguments.output),
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            learning_rate=arguments.lr or (3e-3 if arguments.lora else 5e-4),
            warmup_steps=arguments.steps // 10,
            bf16=torch.cuda.is_available(),
            use_cpu=not torch.cuda.is_available(),
            logging_steps=25,
            save_steps=50,
            save_total_limit=1,
            report_to=[],
        ),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[held_out:],
        eval_dataset=examples[:held_out],
    )
    use_in_trainer(trainer, optimizer_type=arguments.optimizer)

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(arguments.output.glob("checkpoint-*")))
    print(f"held-out loss: {before:.4f} before, {trainer.evaluate()['eval_loss']:.4f} after")


if __name__ == "__main__":
    main()
