"""Dead code, branches, loops and hoisting."""

import numpy as np
import pytest
from passes import graphs
from passes.graphs import all_kinds, branch, item, kinds, loop, loop_bodies, optimised, text

from numfuse.ir import dims
from numfuse.ir.graph import located
from numfuse.ir.location import Location
from numfuse.ir.types import INDEX, INDEX_SCALAR
from numfuse.ir.verifier import verify
from numfuse.ops import build
from numfuse.ops.build import add, apply, constant, multiply
from numfuse.ops.control import FOREVER
from numfuse.ops.views import Window
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.pipeline import optimise

VECTOR = np.array([1.0, -2.0, 0.0, 4.0])


def test_a_cycle_that_feeds_only_itself_is_dead():
    def function(x, flag):
        def step(_, dead, live):
            return branch(flag, lambda: [add(dead, live), add(live, live)], lambda: [dead, live])

        return loop(3, [x, x], step)[1]

    assert text(remove_dead_code(graphs.trace(function, 1.0, True)[0])) == (
        "|%0, %1| %2 = loop(3, True, %0) {|%3, %4| %5 = if(%1) {%6 = add(%4, %4); return %6} "
        "{return %4}; return True, %5}; return %2"
    )


def test_sizes_are_renumbered_past_dead_results():
    def function(x, flag):
        def side(size):
            return lambda: [x, constant(size), build.slice_axis(x, 0, 0, size)]

        types = x.type, INDEX_SCALAR, x.type.with_shape((dims.result(1),))
        return branch(flag, side(1), side(2), types)[2]

    graph = remove_dead_code(graphs.trace(function, VECTOR, True)[0])
    verify(graph)
    size, array = graph.nodes[0].results
    assert array.shape == (size.dim,)


@pytest.mark.parametrize(("count", "left"), [(5, []), (FOREVER, ["Loop"])])
def test_an_unused_loop_stays_if_it_may_never_end(count, left):
    def function(flag):
        loop(count, [], lambda _: [flag], flag)
        return flag

    assert kinds(optimised(function, False)) == left


def test_a_branch_knows_its_condition_and_shares_equal_results():
    def function(x, flag):
        def inner():
            return [x, flag, *branch(flag, lambda: [apply("negative", x)], lambda: [add(x, x)])]

        return branch(flag, inner, lambda: [x, flag, x])

    assert text(optimised(function, VECTOR, True)) == (
        "|%0, %1| %2 = if(%1) {%3 = negative(%0); return %3} {return %0}; return %0, %1, %2"
    )


def test_a_small_scalar_branch_is_a_select():
    graph = optimised(lambda x, flag: branch(flag, lambda: [add(x, x)], lambda: [x]), 1.0, True)
    assert text(graph) == "|%0, %1| %2 = add(%0, %0); %3 = select(%1, %2, %0); return %3"


def test_the_rest_after_an_early_exit_joins_its_branch():
    def function(x, flag):
        status, y = branch(flag, lambda: [constant(1), add(x, x)], lambda: [constant(0), x])
        return branch(apply("equal", status, 0), lambda: [apply("negative", y)], lambda: [y])

    assert text(optimised(function, VECTOR, False)) == (
        "|%0, %1| %2 = if(%1) {%3 = add(%0, %0); return %3} {%4 = negative(%0); return %4}; "
        "return %2"
    )


def test_a_flag_that_never_changes_is_not_carried():
    def function(x):
        def step(index, x, same):
            first = apply("less", index, 1)
            x, same = branch(first, lambda: [add(x, x), constant(True)], lambda: [x, same])
            return [x, same]

        return loop(3, [x, constant(True)], step)

    graph = optimised(function, VECTOR)
    assert len(loop_bodies(graph)[0].parameters) == 2
    assert text(graph).endswith(", True")


@pytest.mark.parametrize(("count", "left"), [(0, []), (1, ["add"]), (2, ["Loop"])])
def test_short_loops_go(count, left):
    assert kinds(optimised(lambda x: loop(count, [x], lambda _, x: [add(x, x)]), VECTOR)) == left


def test_a_loop_that_always_breaks_is_a_branch():
    def function(x, n):
        return loop(n, [x], lambda _, x: [constant(False), add(x, x)], constant(True))

    assert all_kinds(optimised(function, VECTOR, 3)) == ["less", "If", "add"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_over_an_array_needs_no_checks(dynamic):
    def function(x):
        def step(index, total):
            previous = graphs.python_arithmetic("subtract", add(index, 1), 1)
            return [add(total, multiply(item(x, add(index, 1)), item(x, previous)))]

        return loop(dims.maximum(0, x.shape[0] - 1), [constant(0.0)], step)

    graph = optimised(function, VECTOR, dynamic=dynamic)
    assert "Check" not in all_kinds(graph)
    assert kinds(*loop_bodies(graph)) == ["View", "View", "multiply", "add"]


@pytest.mark.parametrize(("count", "offset"), [(0, 9), (3, 1), (4, 1), (3, -5), (3, -2)])
def test_affine_checks_leave_nested_loops(count, offset):
    def function(x, count, offset):
        def step(index, total):
            position = graphs.python_arithmetic("add", index, offset, kind=IndexError)
            return [add(total, item(x, position))]

        return loop(2, [constant(0.0)], lambda _, total: loop(count, [total], step))

    graph = optimised(function, VECTOR, count, offset)
    assert "Check" not in all_kinds(loop_bodies(graph)[0])


def test_a_check_on_arithmetic_that_may_wrap_stays():
    def function(x, stride):
        return loop(5, [constant(0.0)], lambda i, total: [add(total, item(x, multiply(i, stride)))])

    assert "Check" in kinds(*loop_bodies(optimised(function, VECTOR, 2**62)))


def test_checks_stay_behind_host_calls_and_early_exits():
    def calling(x, k):
        def step(index):
            graphs.host_call([], index)
            item(x, k)
            return []

        return loop(3, [], step)

    def leaving(x):
        return loop(9, [], lambda index: [apply("less", item(x, index), 2)], constant(True))

    assert kinds(*loop_bodies(optimised(calling, VECTOR, 9))) == ["record", "Check"]
    assert "Check" in kinds(*loop_bodies(optimised(leaving, VECTOR)))


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("row", [1, 7])
def test_invariant_array_work_leaves_with_its_check(count, row):
    def function(matrix, x, count, row):
        return loop(count, [x], lambda _, x: [add(x, apply("sqrt", item(matrix, row)))])

    graph = optimised(function, np.ones((2, 4)), VECTOR, count, row)
    assert kinds(*loop_bodies(graph)) == ["add"]


def test_only_safe_work_leaves_a_branch_in_a_loop():
    def function(x, k):
        def step(index, y):
            def rare():
                return [multiply(add(y, apply("sqrt", x)), item(x, k))]

            return branch(apply("greater", multiply(index, index), k), rare, lambda: [y])

        return loop(3, [x], step)

    graph = optimised(function, VECTOR, 9)
    assert "sqrt" in kinds(graph)
    assert "Check" in all_kinds(*loop_bodies(graph))


def test_a_fill_that_the_body_writes_stays_in_it():
    def function(x):
        def step(index, total):
            return [add(total, graphs.set_item(build.zeros(x.type), [index], item(x, index)))]

        return loop(4, [build.zeros(x.type)], step)

    assert kinds(*loop_bodies(optimised(function, VECTOR))) == ["View", "View", "Update", "add"]


def test_locations_bounds_and_writes_are_kept():
    where = Location("model.py", 7, "step")

    def function(x):
        with located(lambda: where):
            count = build.reduce("add", build.cast(apply("greater", x, 0), INDEX))
            count.low, count.high = 0, 4
            return add(x, x), count

    graph, _ = graphs.trace(function, VECTOR)
    graph.writes[0] = 0
    better = optimise(graph)
    assert {node.location for node in better.walk()} == {where}
    assert (better.results[1].low, better.results[1].high, better.writes) == (0, 4, {0: 0})


def test_long_chains_need_no_recursion():
    def function(x, n, flag):
        for step in range(1200):
            x = build.update(x, Window((), (step % 4,)), build.cast(n, x.dtype))
            n = build.select(flag, add(n, n), step)
            flag = apply("less", n, 5)
        return build.reshape(x, (2, 2)), n

    graph, _ = graphs.trace(function, VECTOR, 1, True)
    assert kinds(optimise(graph)).count("Select") == 1200
