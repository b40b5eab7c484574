"""Other people's NumPy code, called as its own documentation calls it. `make corpus` runs it.

Entries are chosen before they are tried, and one that fails stays. Do not change an entry to make
it compile: only to make it a valid call in plain Python.
"""
