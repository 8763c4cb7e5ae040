"""A Hugging Face `Trainer` builds its optimizer only when it trains. This has it build one to look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer


def is_trainer(value: object) -> bool:
    names = "create_optimizer", "optimizer", "model", "args"
    return not isinstance(value, Optimizer) and all(hasattr(value, name) for name in names)


@contextmanager
def optimizer_of(trainer: Any) -> Iterator[tuple[Any, list[str]]]:
    """Yields its optimizer, and notes on it. One that is built here is dropped, as sharding may follow."""
    if trainer.optimizer is not None:
        yield trainer.optimizer, []
        return
    if "layerwise" in str(trainer.args.optim).lower():
        raise ValueError(
            "describe cannot build a layer-wise optimizer, because that would add hooks to the model. Call "
            "describe after training."
        )
    notes = (
        ["These sizes are from before the Trainer shards anything."] if trainer.args.world_size > 1 else []
    )
    try:
        trainer.create_optimizer()
        yield trainer.optimizer, notes
    finally:
        trainer.optimizer = None
