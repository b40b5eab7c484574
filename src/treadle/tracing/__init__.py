"""Python to graph: tracers, guards, mutation and control flow."""
