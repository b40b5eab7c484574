"""Random numbers with JAX's bits. `treadle.random` is their public name."""
