"""What is remembered: each parameter's entry, its formats, and checkpoints."""
