"""Functions in files: saved to be loaded again, or exported to C."""
