"""Functions that work on each element."""
