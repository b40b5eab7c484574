"""The loop IR: structured loops over scalars, vectors and pointers. Start with `ir.py`."""
