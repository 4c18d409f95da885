"""What functions of two integers do to ranges: interval arithmetic, were integers unlimited.

If `a` lies in `(0, 9)` and `b` in `(1, 3)`, then `a - b` lies in `subtract((0, 9), (1, 3))`, which
is `(-3, 8)`. None means that nothing is known.
"""

from __future__ import annotations

Span = tuple[int, int]  # The least and the greatest value.


def add(a: Span, b: Span) -> Span:
    return a[0] + b[0], a[1] + b[1]


def subtract(a: Span, b: Span) -> Span:
    return a[0] - b[1], a[1] - b[0]


def multiply(a: Span, b: Span) -> Span:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def minimum(a: Span, b: Span) -> Span:
    return min(a[0], b[0]), min(a[1], b[1])


def maximum(a: Span, b: Span) -> Span:
    return max(a[0], b[0]), max(a[1], b[1])


def floor_divide(a: Span, b: Span) -> Span:
    if b[0] > 0:
        return min(a[0] // b[0], a[0] // b[1]), max(a[1] // b[0], a[1] // b[1])
    largest = max(-a[0], a[1])
    return (min(a[0], 0), max(a[1], 0)) if b[0] == 0 else (-largest, largest)


def remainder(a: Span, b: Span) -> Span:
    return min(0, b[0] + 1), max(0, b[1] - 1)


def bitwise_and(a: Span, b: Span) -> Span | None:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else None


def right_shift(a: Span, b: Span) -> Span | None:
    return (0, a[1] >> b[0]) if a[0] >= 0 and 0 <= b[0] < 64 else None
