"""Passes from graph to graph that serve any target."""
