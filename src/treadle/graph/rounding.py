"""How far compiled arithmetic may stray from what was written."""

from __future__ import annotations

import enum


class Rounding(enum.IntEnum):
    """Each level allows all that the one before does."""

    EXACT = 0  # No multiply-add is fused, and no rewrite changes a rounding.
    DEFAULT = 1  # Sums and matrix products may be fused and reordered, within their error bounds.
    FAST = 2  # So may elementwise arithmetic, and nothing guards against a moved overflow.
