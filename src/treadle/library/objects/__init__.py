"""Objects that are not plain arrays: sparse matrices, dates, records, and pandas's.

One from outside stays a proxy, and some of its methods have traced versions, which read its arrays
live. One that is made from traced values is a `base.Model`.
"""

from treadle.library.objects import records, sparse, times
from treadle.tracing.dispatch import FUNCTIONS


def _register_pandas() -> None:
    from treadle.library.objects import pandas_names

    pandas_names.register()


FUNCTIONS.when_imported("pandas", _register_pandas)
