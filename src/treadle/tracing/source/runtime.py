"""The names that converted code calls. `syntax` says which construct becomes which."""

# ruff: noqa: F401, I001

from contextlib import suppress

from treadle.tracing.outside.proxies import resolved
from treadle.tracing.source import emptiness  # For the truth of text, which it registers.
from treadle.tracing.source.access import (
    Updated, binary, compare, in_place, items, pattern_class, spread, subject,
)  # fmt: skip
from treadle.tracing.source.attributes import (
    Fields, attributes, entering, own_globals, own_locals, refuse_exec,
)  # fmt: skip
from treadle.tracing.source.branches import and_, assert_, if_, not_, or_, truth
from treadle.tracing.source.calls import callee
from treadle.tracing.source.constant_calls import new
from treadle.tracing.source.choices import bound
from treadle.tracing.source.deferred import f_string
from treadle.tracing.source.failures import cause, raised, trying
from treadle.tracing.source.generators import Yielding
from treadle.tracing.source.handlers import finally_, handled, try_
from treadle.tracing.source.loops import collect, for_, while_
from treadle.tracing.source.recursion import default_of, is_looped
from treadle.tracing.source.sequences import Clause, SharedCells
from treadle.tracing.source.standins import CONSTRUCTORS, made
from treadle.tracing.source.state import NOTHING, UNBOUND

EVERY_ERROR = BaseException
dict_, set_ = CONSTRUCTORS[dict], CONSTRUCTORS[set]
