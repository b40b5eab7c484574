"""Graph to loops: fusion, tiling, vector and thread axes, and memory. Start at `pipeline.py`."""
