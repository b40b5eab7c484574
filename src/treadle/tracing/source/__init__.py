"""Conversion of Python's own statements, so that they compile when they depend on traced values.

`compiling`, `syntax`, `jumps` and `names` rewrite a function into calls of `runtime`. `branches`
and `loops` trace blocks; `state`, `merging` and `layouts` turn what those do to Python's variables
into graph values. The other modules give calls, subscripts and containers their traced meaning.
"""

from treadle.tracing.source.entry import call_traced as call_traced
from treadle.tracing.source.entry import convert as convert
from treadle.tracing.source.entry import convert_body as convert_body
