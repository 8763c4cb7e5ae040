"""Precision modes that between them reach every format."""

import pytest
import torch

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8

MODES = {
    "bf16+float32": (BF16, {"master_weights": "float32"}),
    "bf16+remainder": (BF16, {"master_weights": "remainder"}),
    "bf16+remainder+bf16": (BF16, {"master_weights": "remainder", "state_dtype": BF16}),
    "bf16+stochastic": (BF16, {"master_weights": "stochastic"}),
    "bf16+stochastic+int8": (BF16, {"master_weights": "stochastic", "state_dtype": INT8}),
    "fp16+float32+int8": (FP16, {"master_weights": "float32", "state_dtype": INT8}),
    "fp16+stochastic": (FP16, {"master_weights": "stochastic"}),
    "fp32+bf16": (FP32, {"state_dtype": BF16}),
    "fp32+int8": (FP32, {"state_dtype": INT8}),
}

every_mode = pytest.mark.parametrize(("dtype", "options"), MODES.values(), ids=MODES)


def saved(optimizer, key):
    """Each parameter's value of a state key, as a checkpoint has it."""
    return [entry[key] for entry in optimizer.state_dict()["state"].values() if key in entry]
