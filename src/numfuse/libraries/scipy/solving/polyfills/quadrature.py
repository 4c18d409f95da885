"""Adaptive Gauss-Kronrod quadrature with Wynn's extrapolation: QUADPACK's QAGS and QAGI.

The interval with the largest error is halved. Once that is among the smallest, the larger ones get
their turn, and then the total joins a sequence whose limit is estimated. See Piessens and others,
"QUADPACK", 1983. Whatever it would warn of is left to SciPy, so here each such thing gives up.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.libraries.scipy.solving.polyfills.zeros import EPSILON

_HUGE, _TINY = np.finfo(float).max, np.finfo(float).tiny
_MOST_TERMS = 50  # Of the sequence.


def _rule(sample: Any, rule: Any, a: Any, b: Any) -> Any:
    """The integral, its error, and the integrals of the distances from zero and from the mean."""
    (nodes, kronrod, gauss), half = rule, 0.5 * (b - a)
    values = sample(0.5 * (a + b) + half * nodes)
    total = np.sum(kronrod * values)
    size = np.sum(kronrod * abs(values)) * half
    spread = np.sum(kronrod * abs(values - 0.5 * total)) * half
    error = abs(total - np.sum(gauss * values)) * half
    if spread != 0 and error != 0:
        ratio = np.minimum(200 * error / spread, 1.0)
        error = spread * ratio * np.sqrt(ratio)
    floor = 50 * EPSILON * size
    return total * half, np.maximum(error, floor) if floor > _TINY else error, size, spread


class _Limit:
    """Wynn's cross rule, on the last three diagonals of the even columns of the epsilon table."""

    def __init__(self, first: Any) -> None:
        self.table, self.terms = np.zeros((3, _MOST_TERMS // 2 + 1)), 0
        self.earlier, self.count = np.zeros(3), 0
        self.append(first)

    def append(self, term: Any) -> None:
        self.table[2], self.table[1] = self.table[1], self.table[0]
        self.table[0, 0], self.terms = term, self.terms + 1

    def estimate(self) -> Any:
        """The limit, and its error."""
        table, best, least = self.table, self.table[0, 0], _HUGE
        for column in range((self.terms - 1) // 2):
            south, centre, north = table[0, column], table[1, column], table[2, column]
            west = table[2, column - 1] if column else _HUGE
            change = abs(south - centre) + abs(centre - north)
            if _are_equal(south, centre) & _are_equal(north, centre):
                return south, np.maximum(change, 5 * EPSILON * abs(south))
            inverse = 1 / (centre - west) + 1 / (south - centre) - 1 / (centre - north)
            is_flat = (
                _are_equal(west, centre) | _are_equal(south, centre) | _are_equal(north, centre)
            )
            if is_flat | (abs(inverse * centre) <= 1e-4):
                self.terms = 2 * column + 1
                break
            table[0, column + 1] = east = centre + 1 / inverse
            if change + abs(east - south) <= least:
                best, least = east, change + abs(east - south)
        self.terms, self.count = min(self.terms, _MOST_TERMS - 1), self.count + 1
        error = np.sum(abs(best - self.earlier)) if self.count > 3 else _HUGE
        self.earlier[self.count % 3] = best
        return best, np.maximum(error, 5 * EPSILON * abs(best))


def _are_equal(a: Any, b: Any) -> Any:
    return abs(a - b) <= EPSILON * np.maximum(abs(a), abs(b))


def _worst(parts: Any, count: Any, wider_than: Any) -> Any:
    """The part with the largest error among the wide ones, or -1."""
    found, largest = -1, np.float64(-1)
    for at in range(count):
        if (parts[at, 1] - parts[at, 0] > wider_than) & (parts[at, 3] > largest):
            found, largest = at, parts[at, 3]
    return found


def adaptive(sample: Any, rule: Any, a: Any, b: Any, epsabs: Any, epsrel: Any, limit: int) -> Any:
    """The integral from `a` up to `b`, its error, and whether those stand."""
    area, error, size, spread = _rule(sample, rule, a, b)
    goal = np.maximum(epsabs, epsrel * abs(area))
    if (error <= goal and error != spread) or error == 0:
        return area, error, True
    if not error > 100 * EPSILON * size:
        return area, error, False
    has_one_sign = abs(area) >= (1 - 50 * EPSILON) * size
    parts = np.zeros((limit, 4))  # The ends, the integral and the error of each.
    parts[0, 0], parts[0, 1], parts[0, 2], parts[0, 3] = a, b, area, error
    sequence, best, best_error, idle = _Limit(area), area, _HUGE, 0
    small, wide_error, is_on_wide = 0.375 * (b - a), error, False
    at, stalls, late_stalls, setbacks = 0, 0, 0, 0
    for count in range(2, limit):
        low, high, old_area, old_error = parts[at, 0], parts[at, 1], parts[at, 2], parts[at, 3]
        middle, is_resolved = 0.5 * (low + high), True
        for half in range(2):
            row, start, end = (count - 1, middle, high) if half else (at, low, middle)
            found = _rule(sample, rule, start, end)
            parts[row, 0], parts[row, 1] = start, end
            parts[row, 2], parts[row, 3] = found[0], found[1]
            is_resolved &= bool(found[1] != found[3])
        new_area, new_error = parts[at, 2] + parts[count - 1, 2], parts[at, 3] + parts[count - 1, 3]
        area, error = area + new_area - old_area, error + new_error - old_error
        is_stalled = (abs(old_area - new_area) <= 1e-5 * abs(new_area)) & is_resolved
        stall = int(is_stalled & (new_error >= 0.99 * old_error))
        stalls, late_stalls = stalls + stall, late_stalls + stall * is_on_wide
        setbacks += int(is_resolved & (count > 10) & (new_error > old_error))
        reach = (1 + 100 * EPSILON) * (abs(middle) + 1000 * _TINY)
        is_spent = (np.maximum(abs(low), abs(high)) <= reach) | (not np.isfinite(error))
        if is_spent | (stalls >= 10) | (late_stalls >= 5) | (setbacks >= 20):
            break
        if error <= np.maximum(epsabs, epsrel * abs(area)):
            return np.sum(parts[:count, 2]), error, True
        at = _worst(parts, count, -1.0)
        if count == 2:
            wide_error, goal = error, np.maximum(epsabs, epsrel * abs(area))
            sequence.append(area)
        if count == 2 or sequence.terms == 1:
            continue
        wide_error = wide_error - old_error + new_error * (middle - low > small)
        is_on_wide |= bool(parts[at, 1] - parts[at, 0] <= small)
        if not is_on_wide:
            continue
        wide = _worst(parts, count, small) if wide_error > goal else -1
        if wide >= 0 and np.sum(parts[:count, 3] > parts[wide, 3]) < limit + 3 - count:
            at = wide
            continue
        sequence.append(area)
        (guess, guess_error), idle = sequence.estimate(), idle + 1
        if idle > 5 and best_error < 1e-3 * error:
            break
        if guess_error < best_error:
            best, best_error, idle = guess, guess_error, 0
            goal = np.maximum(epsabs, epsrel * abs(best))
            if best_error <= goal:
                cancels = (not has_one_sign) & (np.maximum(abs(best), abs(area)) <= 0.01 * size)
                is_near = (best / area >= 0.01) & (best / area <= 100) & (error <= abs(area))
                return best, best_error, bool(cancels | is_near)
        is_on_wide, small, wide_error = False, 0.5 * small, error
    return area, error, False


def integrate(sample: Any, rule: Any, a: Any, b: Any, ends: Any, *settings: Any) -> Any:
    """`ends` has the signs of the infinite ones. Such a range is mapped to that from 0 to 1."""
    (epsabs, epsrel, _), a, b = settings, np.float64(a), np.float64(b)
    low, high = np.minimum(a, b), np.maximum(a, b)
    origin = np.float64(0) if len(ends) == 2 else low if ends == (1,) else high

    def mapped(t: Any) -> Any:
        return sum([sample(origin + sign * (1 - t) / t) for sign in ends]) / t / t

    area, error, stands = np.float64(0), np.float64(0), False
    is_plain = np.isfinite(origin) & (len(ends) > 0 or np.isfinite(low))
    if is_plain & (low < high) & ((epsabs > 0) | (epsrel >= 50 * EPSILON)):
        start, end = (np.float64(0), np.float64(1)) if ends else (low, high)
        area, error, stands = adaptive(mapped if ends else sample, rule, start, end, *settings)
    return float(-area if b < a else area), float(error), stands
