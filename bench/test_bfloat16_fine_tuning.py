"""The fine-tuning example's gain in held-out loss in bfloat16, as a share of the same run's in float32."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from fused_optim import use_in_trainer
from tests.support.fine_tuning import example

STEPS = 20
TEXT = "\n\n".join(topics.values())  # Python's language reference
CASES = {
    "AdamW": ("adamw", None, 0.9),
    'AdamW with `master_weights="nearest"`, as in torch': ("adamw", "nearest", 0),
    "Muon": ("muon", None, 0.9),
}


@functools.cache
def losses(folder, dtype, optimizer, master_weights=None):
    """Both are measured in float32, so that only the weights differ. `optimizer=None` is torch's AdamW."""
    script = example()
    words = ["--text=unread", f"--output={folder}", f"--steps={STEPS}", "--batch=2"]
    tokens = transformers.AutoTokenizer.from_pretrained(script.MODEL)(TEXT, verbose=False)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(script.MODEL, use_kernels=False)
    assert model.dtype == torch.bfloat16

    def held_out_loss():
        wide = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
        wide.load_state_dict(model.state_dict())
        return script.make_trainer(wide, tokens, script.parse_arguments(words)).evaluate()["eval_loss"]

    before = held_out_loss()
    trainer = script.make_trainer(
        model if dtype == model.dtype else model.to(dtype), tokens, script.parse_arguments(words)
    )
    trainer.args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    if optimizer:
        use_in_trainer(trainer, optimizer_type=optimizer, master_weights=master_weights)
    trainer.train()
    return before, held_out_loss()


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_smollm2(report, tmp_path_factory, case):
    optimizer, master_weights, target = CASES[case]
    folder = tmp_path_factory.getbasetemp()
    before, after = losses(folder, torch.bfloat16, optimizer, master_weights)
    _, in_float32 = losses(folder, torch.float32, None if optimizer == "adamw" else optimizer)
    share = (before - after) / (before - in_float32)
    figures = {"fall of the loss": f"{before - after:.4f}", "share of float32's fall": f"{share:.0%}"}
    report("bfloat16 fine-tune", case, figures)
    assert in_float32 < before
    assert share >= target if target else share < 0.9  # or the benchmark could not tell the two apart
