"""Runs each fine-tuning stack from its own config file, in the environment that `.ci/frameworks` made."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
STEPS, SAVED_AT = 6, 3
QUIET = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "WANDB_MODE": "disabled",
}
COMMON = {
    "learning_rate": 0.003,
    "adam_epsilon": 1e-6,  # the default turns the rounding of a gradient near 0 into a whole step
    "max_grad_norm": 0.5,
    "max_steps": STEPS,
    "save_steps": SAVED_AT,
    "warmup_steps": 1,
    "logging_steps": 1,
    "gradient_accumulation_steps": 1,
    "seed": 0,
    "bf16": False,
    "fp16": False,
}
TRAINERS = COMMON | {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none"}


def write_inputs(folder):
    """Writes a tiny Llama with a tokenizer of bytes, and sums to learn in each stack's format."""
    import tokenizers
    import transformers

    symbols = ["<s>", "</s>", "<pad>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    of_bytes = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    of_bytes.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    of_bytes.decoder = tokenizers.decoders.ByteLevel()
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=of_bytes, **marks).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.LlamaConfig(vocab_size=len(symbols), **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

    sums = [(f"What is {a} plus {b}?", f"It is {a + b}.") for a in range(8) for b in range(8)]
    alpaca = [{"instruction": question, "input": "", "output": answer} for question, answer in sums]
    (folder / "alpaca.jsonl").write_text("\n".join(map(json.dumps, alpaca)))
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": " ".join(pair)}) for pair in sums))
    (folder / "dataset_info.json").write_text(json.dumps({"sums": {"file_name": "alpaca.jsonl"}}))
    (folder / "plugin.py").write_text("import fused_optim.integrations.swift\n")


class Stack(NamedTuple):
    module: list[str]  # what follows `python -m`, up to the config file
    config: dict
    ours: dict | None = None  # the lines that choose our optimizer. Without any, it takes the launcher.


STACKS = {
    "trl": Stack(
        ["trl.scripts.sft", "--config"],
        TRAINERS
        | {
            "model_name_or_path": "model",
            "datasets": [{"path": "json", "data_files": "text.jsonl"}],
            "dtype": "float32",
        },
    ),
    "llamafactory": Stack(
        ["llamafactory.launcher"],
        TRAINERS
        | {"model_name_or_path": "model", "stage": "sft", "do_train": True, "finetuning_type": "full"}
        | {"dataset": "sums", "dataset_dir": ".", "template": "default", "dataloader_num_workers": 0},
    ),
    "axolotl": Stack(
        ["axolotl.cli.train"],
        COMMON
        | {"base_model": "model", "datasets": [{"path": "alpaca.jsonl", "type": "alpaca"}]}
        | {"micro_batch_size": 2, "sequence_len": 256, "dataset_num_proc": 1},
        {"plugins": ["fused_optim.integrations.axolotl.Plugin"]},
    ),
    "swift": Stack(
        ["swift.cli.main", "sft"],
        TRAINERS
        | {"model": "model", "model_type": "llama", "template": "default", "dataset": "alpaca.jsonl"}
        | {"tuner_type": "full", "torch_dtype": "float32", "check_model": False, "add_version": False}
        | {"dataloader_num_workers": 0},
        {"external_plugins": "plugin.py", "optimizer": "fused_optim"},
    ),
}


def run_python(environment, arguments, folder):
    """Returns the finished process, with all that it has printed in `stdout`."""
    programs = ROOT / ".stacks" / environment / "bin"
    variables = os.environ | QUIET | {"HF_HOME": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    variables |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}", "PATH": f"{programs}:{os.environ['PATH']}"}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run compiles the whole stack
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([programs / "python", *arguments], cwd=folder, env=variables, timeout=900, **output)


def start(name, folder, output, lines, *, ours, ranks=1):
    stack = STACKS[name]
    config = stack.config | {"output_dir": str(output)} | ((stack.ours or {}) if ours else {}) | lines
    file = output.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(config))
    command = ["-m", *stack.module, str(file)]
    if ours and stack.ours is None:
        command = ["-m", "fused_optim", "run", *command]
    if ranks > 1:
        here = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
        command = ["-m", "torch.distributed.run", *here, *command]
    return run_python(name, command, folder)


class Run(NamedTuple):
    losses: list[float]
    weights: dict
    optimizer: dict
    halfway: str  # the checkpoint to resume from
    printed: str


def train(name, folder, output, lines, *, ours, ranks=1):
    process = start(name, folder, output, lines, ours=ours, ranks=ranks)
    assert process.returncode == 0, process.stdout[-6000:]
    assert process.stdout.count("fused_optim trains") == ours
    last = output / f"checkpoint-{STEPS}"
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert len(losses) == STEPS
    (weights,) = last.glob("*model.safetensors")
    optimizer = torch.load(last / "optimizer.pt")
    assert ("fused_optim" in optimizer["param_groups"][0]) == ours or "resume_from_checkpoint" in lines
    halfway = str(output / f"checkpoint-{SAVED_AT}")
    return Run(losses, load_file(weights), optimizer, halfway, process.stdout)
