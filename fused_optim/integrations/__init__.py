"""Each training framework has one file here. `tensors/frameworks.py` says what the core asks of them.

Importing one of these files does not import its framework, except for torchtitan's.
"""

from . import accelerate, deepspeed, megatron, nanotron, transformers, veomni  # noqa: F401
