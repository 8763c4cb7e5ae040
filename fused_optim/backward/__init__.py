"""This steps inside the backward pass, so that the gradients never all exist at once."""
