"""Calling compiled functions: arguments, specialisations and their caches."""
