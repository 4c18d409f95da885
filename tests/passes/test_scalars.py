"""Folding, range analysis, exact algebra and common subexpressions."""

import numpy as np
import pytest
from passes.graphs import all_kinds, branch, check, item, kinds, optimised, python_arithmetic, text

from numfuse.ir.types import BOOL, INDEX
from numfuse.ops import build
from numfuse.ops.build import add, apply, cast, multiply
from numfuse.ops.indexing import Gather
from numfuse.ops.sources import Iota

FLOATS = np.array([0.0, -0.0, 1.5, np.inf, np.nan, 5e-324])
INTEGERS = np.array([0, -1, 7, 2**63 - 1, -(2**63)])


@pytest.mark.parametrize(
    ("name", "array", "number", "left"),
    [
        ("multiply", FLOATS, 1, []),
        ("divide", FLOATS, 1, []),
        ("subtract", FLOATS, 0.0, []),
        ("add", FLOATS, -0.0, []),
        ("add", FLOATS, 0.0, ["View", "add"]),
        ("subtract", FLOATS, -0.0, ["View", "subtract"]),
        ("multiply", FLOATS, 0, ["View", "multiply"]),
        ("divide", FLOATS, -8, ["View", "multiply"]),
        ("divide", FLOATS, 3, ["View", "divide"]),
        ("divide", FLOATS, 5e-324, ["View", "divide"]),
        ("multiply", FLOATS.astype(complex), 1, ["View", "multiply"]),
        ("add", INTEGERS, 0, []),
        ("multiply", INTEGERS, 0, ["View"]),
        ("bitwise_and", INTEGERS, -1, []),
        ("floor_divide", INTEGERS, 1, []),
        ("bitwise_xor", INTEGERS > 0, True, ["invert"]),
        ("bitwise_or", INTEGERS > 0, True, ["View"]),
    ],
)
def test_only_exact_identities_apply(name, array, number, left):
    assert kinds(optimised(lambda x: apply(name, x, number), array)) == left


def test_fast_math_drops_zeros_and_divisions():
    def function(x, row):
        zero = multiply(x, 0)
        return add(x, zero), build.divide(x, 5), build.divide(x, build.broadcast(row, x.shape))

    graph = optimised(function, np.ones((2, 3)), np.array([1.0, 2.0, 4.0]), fast_math=True)
    assert graph.results[0] is graph.parameters[0]
    divisions = [node for node in graph.nodes if getattr(node.op, "name", "") == "divide"]
    assert [node.result.shape for node in divisions] == [(3,)]


@pytest.mark.parametrize(
    ("source", "middle", "target", "casts"),
    [
        ("f4", "f8", "f4", 0),
        ("i2", "i8", "f4", 1),
        ("i4", "f8", "i4", 0),
        ("i8", "f8", "i8", 2),
        ("f8", "f4", "f8", 2),
        ("i4", "f8", "i1", 2),
    ],
)
def test_lossless_casts_collapse(source, middle, target, casts):
    array = np.array([1, -3, 300], source)
    graph = optimised(lambda x: cast(cast(x, np.dtype(middle)), np.dtype(target)), array)
    assert kinds(graph) == ["Cast"] * casts


def test_equal_work_is_shared_and_negations_cancel():
    def function(x):
        return add(apply("exp", x), apply("exp", apply("negative", apply("negative", x))))

    assert text(optimised(function, FLOATS)) == "|%0| %1 = exp(%0); %2 = add(%1, %1); return %2"


def test_folding_makes_no_large_array():
    def function():
        return add(Iota(3)(), 1), add(Iota(500)(), 1), add(build.full((500,), 2, INDEX), 1)

    assert text(optimised(function)) == (
        "%0 = iota(); %1 = view<[500], []>(1); %2 = add(%0, %1); %3 = view<[500], []>(3); "
        "return [1, 2, 3], %2, %3"
    )


def test_a_read_behind_a_failing_check_is_not_folded():
    assert "Check" in kinds(optimised(lambda: item(build.constant([1, 2]), 5)))


def test_arithmetic_that_may_wrap_is_not_taken_for_exact():
    def function(n):
        return apply("less", n, add(n, 1)), apply("floor_divide", multiply(n, 4), 4)

    graph = optimised(function, 2**63 - 1)
    assert kinds(graph) == ["add", "less", "multiply", "floor_divide"]


def test_checked_arithmetic_is_exact():
    graph = optimised(lambda n: apply("less", n, python_arithmetic("add", n, 1)), 5)
    assert text(graph) == "|%0| %1 = add_overflows(%0, 1); %2 = invert(%1); check(%2); return True"


def test_sizes_and_small_integers_need_no_checks():
    def function(table, byte, x):
        longer = python_arithmetic("add", x.shape[0], 1)
        return item(table, cast(byte, INDEX)), longer

    graph = optimised(function, np.arange(256), np.uint8(200), FLOATS)
    assert kinds(graph) == ["Cast", "View"]
    graph = optimised(lambda x: python_arithmetic("add", x.shape[0], 1), FLOATS, dynamic=True)
    assert kinds(graph) == ["DimValue"]


def test_index_arrays_in_range_need_no_check():
    def function(x):
        rows = Iota(2000)()
        check(build.reduce("bitwise_and", apply("less", rows, 2000)))
        return Gather()(x, rows)

    assert kinds(optimised(function, np.ones(2000))) == ["Iota", "Gather"]


def test_a_check_covers_only_what_it_dominates():
    def function(x, i, flag):
        (first,) = branch(flag, lambda: [item(x, i)], lambda: [build.constant(0.0)])
        second = item(x, i)
        (third,) = branch(flag, lambda: [item(x, i)], lambda: [first])
        return second, third

    assert all_kinds(optimised(function, FLOATS, 2, True)).count("Check") == 2


def test_a_condition_bounds_an_index():
    def function(x, i):
        inside = apply("bitwise_and", apply("greater", i, 0), apply("less", i, x.shape[0]))
        return branch(
            inside, lambda: [item(x, python_arithmetic("subtract", i, 1))], lambda: [zero()]
        )

    def zero():
        return build.constant(0.0)

    assert "Check" not in all_kinds(optimised(function, FLOATS, 2, dynamic=True))


def test_a_status_compared_with_a_constant_is_its_condition():
    def function(flag):
        return apply("not_equal", build.select(flag, 3, 0), 0), cast(cast(flag, INDEX), BOOL)

    assert text(optimised(function, True)) == "|%0| return %0, %0"
