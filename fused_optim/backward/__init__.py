"""This steps inside the backward pass, so that the gradients never all exist at once."""

from .session import refuse_scaled_loss, stepping_on_arrival

__all__ = ["refuse_scaled_loss", "stepping_on_arrival"]
