"""Facts about one tensor: its memory, its gradient, and how it lies on the ranks."""
