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


class Counted:
    __match_args__ = ("level", "row")

    def __init__(self, x):
        self.x, self.reads = x, 0

    @property
    def level(self):
        self.reads += 1
        return self.x[0] * self.reads

    @property
    def row(self):
        self.reads += 10
        return self.x[1:]

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        self.reads += 100
        raise AttributeError(name)


def properties(counted):
    total = getattr(counted, "level", 0.0)
    for at in range(3):
        match counted if counted.x[at] else Point(total, total):
            case Counted(absent=1):
                total -= 1000
            case Counted(level=0, row=row) | Counted(15, row):
                total += row.sum()
            case Counted(float(level), row) if level > 100:
                row[0] += 1
                total += level
            case Counted(level) | Point(level):
                total -= level
    return total


def test_a_property_is_read_as_often_as_python_reads_it():
    fast = nf.jit(properties, backend=BACKENDS[-1], strict=True)
    for row in ([0, 1, 2], [1, 0, 2], [15 / 113, 2, 4], [0.01, 6, 0]):
        agree(fast, properties, Counted(np.array(row, float)))
