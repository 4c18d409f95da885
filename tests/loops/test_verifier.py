"""The loop verifier accepts a small program, and rejects each way of breaking it."""

import dataclasses

import numpy as np
import pytest

from numfuse.ir import dims
from numfuse.ir.graph import Region, Value
from numfuse.ir.types import BOOL, INDEX, INDEX_SCALAR, GraphError
from numfuse.loops.ir.expressions import Apply, Literal, Load, Place, Position, Scalar, Slot
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Delivery,
    Kernel,
    Nest,
    Product,
    Program,
    Repeat,
    Reserve,
    Store,
    Swap,
)
from numfuse.loops.passes.memory import plan_memory
from numfuse.loops.verifier import verify
from numfuse.ops.elementwise import Elementwise

F4, F8 = np.dtype("f4"), np.dtype("f8")
TRUE, ONE, ROW = Literal(True, BOOL), Literal(1.0, F8), dims.axis(0)
N, INDEX_OF_LOOP, CARRIED, RESULT = (Value(INDEX_SCALAR, Region()) for _ in range(4))
SET_N = Assign(N, Position(8))
ARGUMENT, FIXED, OTHER, GROWING, SPARE = (
    Slot(F8, 8, writable=False, home=0),
    *(Slot(F8, size) for size in (8, 8, None, None)),
)
RESERVE = Reserve(GROWING, (8,))


def at(slot, index=ROW, size=8):
    return Place(slot, (size,), (index,))


def fill(place, value=ONE, size=8, combine=None, **axes):
    return Kernel((Nest((size,), (Store(place, value, combine),), **axes),))


def branch(first, second, condition=TRUE):
    return Branch(condition, (Block(first), Block(second)))


def loop(steps, initial=Position(0), following=Scalar(CARRIED), slots=()):  # noqa: B008
    body = Block(steps, [TRUE, following])
    return Repeat(4, INDEX_OF_LOOP, (TRUE, initial), (CARRIED,), body, (RESULT,), slots)


def program(*steps, deliveries=()):
    return Program(Block(list(steps)), list(deliveries), [], 1)


def test_a_program_in_order_is_accepted():
    whole = program(
        SET_N,
        branch([RESERVE], [Reserve(SPARE, (N.dim,)), Swap(GROWING, SPARE)]),
        loop([fill(at(GROWING, INDEX_OF_LOOP.dim), Load(at(ARGUMENT)))], slots=(GROWING,)),
        fill(at(FIXED, RESULT.dim), Load(at(GROWING)), combine="add", reduced=frozenset([0])),
        fill(at(OTHER), Load(at(FIXED))),
    )
    assert verify(plan_memory(whole)) is None


NEGATED = Apply(Elementwise("negative"), [ONE], F4)
MATRIX = Place(FIXED, (2, 2), (dims.axis(0), dims.axis(1)))
BROKEN = [
    ("not in scope", [fill(at(FIXED), size=N.dim), SET_N]),
    ("not in scope", [branch([SET_N], []), fill(at(FIXED, N.dim))]),
    ("not in scope", [loop([]), fill(at(FIXED, INDEX_OF_LOOP.dim))]),
    ("not in scope", [loop([SET_N]), Reserve(GROWING, (N.dim,))]),
    ("not in scope", [loop([], initial=Scalar(RESULT))]),
    ("defined twice", [SET_N, loop([SET_N])]),
    ("an axis that its nest lacks", [fill(at(FIXED, dims.axis(1)))]),
    ("an axis that its nest lacks", [Assign(N, Position(ROW))]),
    ("marks an axis", [fill(at(FIXED), serial=frozenset([1]))]),
    ("before it has memory", [fill(at(GROWING)), RESERVE]),
    ("before it has memory", [branch([RESERVE], []), fill(at(FIXED), Load(at(GROWING)))]),
    ("before it has memory", [loop([RESERVE]), fill(at(GROWING))]),
    ("before it has memory", [RESERVE, Swap(GROWING, SPARE), fill(at(GROWING))]),
    ("before it has memory", [RESERVE, loop([Swap(GROWING, SPARE)], slots=(GROWING,))]),
    ("static size", [Reserve(FIXED, (8,))]),
    ("unlike slots", [RESERVE, Swap(FIXED, GROWING)]),
    ("wrong rank", [fill(Place(FIXED, (2, 4), (ROW,)))]),
    ("wrong rank", [fill(at(FIXED), Load(Place(OTHER, (8,), ())))]),
    ("exceeds its slot", [fill(at(FIXED, size=9))]),
    ("read-only", [fill(at(ARGUMENT))]),
    ("changes the dtype", [fill(at(FIXED), Literal(1, INDEX))]),
    ("wrong dtype", [fill(at(Slot(F4, 8)), NEGATED)]),
    ("mixes dtypes", [Product((2, 2), 2, MATRIX, MATRIX, Slot(F4, 4))]),
    ("epilogue", [Product((2, 2), 2, MATRIX, MATRIX, OTHER, fill(at(OTHER)).nests[0])]),
    ("receivers", [Assign(N, ONE)]),
    ("receivers", [branch([], [], condition=ONE)]),
    ("receivers", [loop([], following=ONE)]),
    ("receivers", [Branch(TRUE, (Block([], [Position(1)]), Block()), (N,))]),
    ("reduced axes", [fill(at(FIXED, 0), combine="add")]),
    ("reduced axes", [fill(at(FIXED), combine="add", reduced=frozenset([0]))]),
    ("their rows", [Kernel((*fill(at(FIXED)).nests, *fill(at(OTHER), size=4).nests), 1)]),
]


@pytest.mark.parametrize("message, steps", BROKEN)
def test_a_broken_program_is_rejected(message, steps):
    with pytest.raises(GraphError, match=message):
        verify(program(*steps))


def test_a_result_needs_memory():
    with pytest.raises(GraphError, match="before it has memory"):
        verify(program(deliveries=[Delivery(GROWING, (8,), 1)]))


def test_the_slots_of_a_step_may_not_overlap():
    planned = plan_memory(program(fill(at(OTHER), Load(at(FIXED)))))
    memory = dataclasses.replace(planned.memory, offsets={FIXED: 0, OTHER: 56})
    with pytest.raises(GraphError, match="overlap"):
        verify(dataclasses.replace(planned, memory=memory))
