"""What is computed. Nothing here knows of ranks or checkpoints."""
