"""The building blocks of neural networks. `treadle.nn` is their public name."""
