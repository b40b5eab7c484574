"""The back end for NVIDIA GPUs, and its simulator."""
