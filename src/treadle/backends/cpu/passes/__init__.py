"""Passes that fit a graph to a processor's caches and registers."""
