"""Conversion of Python's own statements, so that they compile when they depend on traced values.

`compiling`, `syntax`, `jumps` and `names` rewrite a function into calls of `runtime`. `branches`
and `loops` trace blocks; `state`, `merging` and `layouts` turn what those do to Python's variables
into graph values. The other modules give calls, subscripts and containers their traced meaning.

Stand-ins (`Choice`, `Text`, `Range`, `Indexed`...) take part through optional methods:
`__reaches__()` lists what one holds, for a snapshot; `__rebuild__(*parts)` is its inverse;
`__finished__()` gives the function and the arguments that make its real value after a run; and
`__length__()` is `len` as a size. `__stands_for__()` is an object of the type that it would have.
`operands` describes `__traced__` and `__rows__`.
"""
