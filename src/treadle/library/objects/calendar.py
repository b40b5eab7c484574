"""Changing the unit of a count of time. The calendar is the Gregorian one, extended backwards."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.library.registry import unsupported

NAT = -(2**63)
_CALENDAR_UNITS = ("Y", "M")
_CYCLE = 146_097  # The days of 400 years.
_EPOCH = 719_468  # From 1 March of the year 0 to 1970. With March first, a leap day comes last.


def _days_before(year: Any) -> Any:
    return 365 * year + year // 4 - year // 100 + year // 400


def _first_day(months: Any) -> Any:
    year, month = divmod(months + (1970 * 12 - 2), 12)
    return _days_before(year) + (153 * month + 2) // 5 - _EPOCH


def _month_of(days: Any) -> Any:
    cycle, day = divmod(days + _EPOCH, _CYCLE)
    year = (day - day // 1460 + day // 36_524 - day // (_CYCLE - 1)) // 365
    month = (5 * (day - _days_before(year)) + 2) // 153
    return (400 * cycle + year) * 12 + month - (1970 * 12 - 2)


def _scaled(ticks: Any, source: Any, target: Any) -> Any:
    """Between units that have a fixed ratio, rounding down."""
    ones = [np.timedelta64(1, unit) for unit in (source, target)]
    common = np.result_type(*ones)
    up, down = (int(x.astype(common).astype(np.int64)) for x in ones)
    return ticks * up // down


def converted(ticks: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    """The ticks of one dtype as those of another."""
    old, new = np.datetime_data(source), np.datetime_data(target)
    if old == new or "generic" in (old[0], new[0]):
        return ticks
    if (old[0] in _CALENDAR_UNITS) == (new[0] in _CALENDAR_UNITS):
        found = _scaled(ticks, old, new)
    elif source.kind == "m":
        unsupported(f"a conversion from {source} to {target}, whose months have no one length,")
    elif old[0] in _CALENDAR_UNITS:
        found = _scaled(_first_day(_scaled(ticks, old, "M")), "D", new)
    else:
        found = _scaled(_month_of(_scaled(ticks, old, "D")), "M", new)
    return np.where(ticks == NAT, NAT, found)
