"""The methods of `np.random`'s generators and of `random`'s, drawn by the native code.

A draw is the generator's own, to the last bit. NumPy exports the C routines of `Generator`, which
`distributions` calls through a `source`. Those of `RandomState` (`legacy`) and of `random`
(`python`), and all that picks and shuffles (`picking`), are plain Python over a stream of uniform
numbers, converted like a user's code. `methods` finds the one to use.
"""
