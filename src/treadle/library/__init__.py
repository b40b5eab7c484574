"""The array functions, composed from primitives.

Importing a module teaches tracers to answer its NumPy functions. `treadle` imports those that have
public names; the ones here only add operators and methods.
"""

from treadle.library import attributes, indexing, operators, ufunc_methods
