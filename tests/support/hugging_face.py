"""A tiny Llama, and Trainer runs of it."""

import pytest
import torch
import transformers
from torch import nn

from fused_optim import use_in_trainer


def llama(width=16, layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 32, "attention_bias": True}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


class Branching(nn.Module):
    """Each batch takes one of three branches. On two ranks, one or two are unused, and others each time."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(32, 8)
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.head = nn.Linear(8, 32)

    def forward(self, input_ids, labels):
        hidden = self.branches[input_ids[0, 0] % 3](self.embed(input_ids)).tanh()
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


class Killed(Exception):
    pass


class KillAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


def trainer_of(model, folder, options=None, **arguments):
    """With `options`, it uses our optimizer."""
    tokens = torch.randint(32, (64, 12), generator=torch.Generator().manual_seed(0))
    defaults = {"max_steps": 8, "learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
    defaults |= {"lr_scheduler_type": "cosine", "warmup_steps": 2, "adam_beta2": 0.95, "adam_epsilon": 1e-6}
    defaults |= {"logging_steps": 1, "save_steps": 4, "disable_tqdm": True, "report_to": [], "use_cpu": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if options is not None:
        use_in_trainer(trainer, **options)
    return trainer


def outcome(trainer, **keywords):
    """The weights after training, and what was logged of each step."""
    trainer.train(**keywords)
    weights = {
        name: getattr(p, "full_tensor", p.clone)().detach() for name, p in trainer.model.named_parameters()
    }
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(logs) == trainer.args.max_steps
    return weights | {
        key: torch.tensor([entry[key] for entry in logs]) for key in ("grad_norm", "learning_rate")
    }


def killed_and_resumed(build):
    doomed = build()
    doomed.add_callback(KillAfter(6))
    with pytest.raises(Killed):
        doomed.train()
    doomed.accelerator.wait_for_everyone()
    return outcome(build(), resume_from_checkpoint=True)


def assert_follows(ours, theirs):
    """To float32's rounding, over 8 steps."""
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
