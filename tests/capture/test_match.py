"""`match`, on run-time values."""

from dataclasses import dataclass

import numpy as np
import pytest
from harness import BACKENDS, agree

import numfuse as nf


@dataclass
class Point:
    x: float
    y: float


def values(x):
    total = x[0]
    for v in x:
        match int(v) % 5:
            case 0 | 1:
                total += v
            case 2 if total > 3:
                break
            case other:
                total -= other
    return total


def sequences(x):
    match [v for v in x if v > 2]:
        case []:
            return x[0]
        case [only]:
            return -only
        case [3, *rest] | [*rest, 4]:
            return len(rest)
        case [first, *_, last]:
            return first - last


def objects(x):
    shape = {"kind": "dot", "at": Point(x[0], x[1])} if x[2] else None
    match shape:
        case None:
            return "nothing"
        case {"at": Point(0, y=float(height)), **others}:
            return height, others
        case {"kind": "dot", "at": Point() as point} if point.x > point.y:
            return point


@pytest.mark.parametrize("program", [values, sequences, objects])
def test_cases_are_chosen_at_run_time(program):
    fast = nf.jit(program, backend=BACKENDS[-1], strict=True)
    for row in ([0, 1, 2], [3, 7, 2], [9, 2, 4], [5, 6, 0], [1, 2, 8], [7, 2, 2]):
        agree(fast, program, np.array(row, float))
    assert fast.cache_info().compiles == 1
