"""One process's launches, and the checks that they still fit its tensors. Nothing here communicates."""
