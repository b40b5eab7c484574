"""Python's containers, as plain Python over run-time lists, converted like a user's code.

`standins` says when one of them takes the place of a real container, and `storage` has the few
operations that they are not written in.
"""
