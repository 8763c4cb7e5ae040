"""The engine holds a run's state, and steps, saves and loads it."""
