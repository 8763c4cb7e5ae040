"""Each training framework has one file here. `tensors/frameworks.py` says what the core asks of them.

Importing one of these files does not import its framework, except for axolotl's, ms-swift's and torchtitan's.
"""

from . import accelerate, deepspeed, megatron, nanotron, timm, transformers, veomni  # noqa: F401
