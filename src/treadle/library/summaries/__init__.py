"""Reductions and statistics."""
