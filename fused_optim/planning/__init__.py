"""This plans one process's launches, and checks that they still fit. Nothing here communicates."""
