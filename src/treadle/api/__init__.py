"""The functions that take functions: control flow, derivatives, `vmap` and rewrites."""
