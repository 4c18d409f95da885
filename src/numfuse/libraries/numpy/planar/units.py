"""Converts counts of one unit of time to another, by NumPy's calendar. NaT is for the caller."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from numfuse.frontend.values.lowerings import Unlowered
from numfuse.ir.types import DType

_MONTHS = {"Y": 12, "M": 1}
_SECONDS = {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1}
_FRACTIONS = ("ms", "us", "ns", "ps", "fs", "as")
_DAY = Fraction(_SECONDS["D"])
# The calendar repeats every 400 years. Years are taken to start in March, so leap days come last.
_ERA_DAYS, _ERA_START = 146097, 719468  # From 0000-03-01 to 1970-01-01.


def _length(dtype: DType) -> Fraction:
    """In months if the unit is the calendar's, and otherwise in seconds."""
    unit, count = np.datetime_data(dtype)
    if unit in _FRACTIONS:
        return Fraction(count, 1000 ** (1 + _FRACTIONS.index(unit)))
    return Fraction(count * (_MONTHS | _SECONDS)[unit])


def _scaled(counts: Any, factor: Fraction) -> Any:
    if max(factor.numerator, factor.denominator) >= 2**63:
        raise Unlowered
    counts = counts if factor.numerator == 1 else counts * factor.numerator
    return counts if factor.denominator == 1 else counts // factor.denominator


def _days_of_months(months: Any) -> Any:
    shifted = months + (1970 * 12 - 2)
    years = shifted // 12
    before = 365 * years + years // 4 - years // 100 + years // 400
    return before + (153 * (shifted - 12 * years) + 2) // 5 - _ERA_START


def _months_of_days(days: Any) -> Any:
    shifted = days + _ERA_START
    eras = shifted // _ERA_DAYS
    day = (shifted - eras * _ERA_DAYS).astype(np.uint32)
    year = (day - day // 1460 + day // 36524 - day // (_ERA_DAYS - 1)) // 365
    month = (5 * (day - (365 * year + year // 4 - year // 100)) + 2) // 153
    return eras * 4800 + (12 * year + month) - (1970 * 12 - 2)


def is_rescaled(old: DType, new: DType) -> bool:
    units = np.datetime_data(old), np.datetime_data(new)
    return units[0] != units[1] and units[0][0] != "generic"


def rescaled(counts: Any, old: DType, new: DType) -> Any:
    """Rounded down. The units differ, and neither is generic."""
    was_months, is_months = (np.datetime_data(one)[0] in _MONTHS for one in (old, new))
    if np.datetime_data(new)[0] == "generic":
        raise Unlowered
    source, target = _length(old), _length(new)
    if was_months == is_months:
        return _scaled(counts, source / target)
    if old.kind == "m":  # NumPy takes the average month, and only if told to.
        raise Unlowered
    if was_months:
        return _scaled(_days_of_months(_scaled(counts, source)), _DAY / target)
    return _scaled(_months_of_days(_scaled(counts, source / _DAY)), 1 / target)
