"""Differentiation and batching, from graph to graph."""
