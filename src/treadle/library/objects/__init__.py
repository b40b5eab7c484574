"""Objects that are not plain arrays: sparse matrices, dates, records, and pandas's.

One from outside stays a proxy, and some of its methods have traced versions, which read its arrays
live. One that is made from traced values is a `base.Model`.
"""

from treadle.library.objects import sparse
