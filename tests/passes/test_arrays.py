"""Views, reshapes, updates, reductions, products and masks."""

import numpy as np
import pytest
from passes.graphs import flattened, kinds, mask_positions, masked, optimised, text

from numfuse.ir import dims
from numfuse.ops import build
from numfuse.ops.build import add, apply, broadcast, multiply, reshape, transpose, update, view
from numfuse.ops.indexing import Scatter
from numfuse.ops.reductions import MatMul
from numfuse.ops.views import View, Window

MATRIX = np.array([[0.0, -0.0, 1.0, -2.0], [3.0, np.nan, -1.0, 2.0], [4.0, 5.0, -6.0, 7.0]])
ROW = np.array([1.0, -0.0, 2.0, 4.0])
WHOLE = np.arange(24).reshape(2, 3, 4)


def row(position):
    return Window((4,), (position, dims.axis(0)))


def test_views_compose():
    flip = View((4,), (3 - dims.axis(0),))
    assert text(optimised(lambda x: flip(flip(x)), ROW)) == "|%0| return %0"


def test_a_view_sees_through_a_reshape_where_that_is_affine():
    def function(x):
        return view(reshape(x, (6, 4)), row(4)), build.slice_axis(reshape(x, (24,)), 0, 2, 5)

    assert text(optimised(function, WHOLE)) == (
        "|%0| %1 = view<[4], [1, 1, i0]>(%0); %2 = reshape<[24]>(%0); "
        "%3 = view<[5], [i0 + 2]>(%2); return %1, %3"
    )


def test_a_reshape_moves_up_through_work_that_nothing_else_reads():
    def function(x, bias):
        return reshape(add(x, broadcast(bias, x.shape)), (6, 4))

    assert kinds(optimised(function, WHOLE, np.arange(4))) == ["Reshape", "View", "add"]

    def flat_work(x):
        return reshape(apply("negative", reshape(x, (4, 3))), (3, 4))

    assert kinds(optimised(flat_work, MATRIX)) == ["negative"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_work_comes_before_a_broadcast(dynamic):
    def function(x, line, scalar):
        inverse = build.divide(1, broadcast(line, x.shape))
        return inverse, apply("sqrt", broadcast(scalar, x.shape))

    graph = optimised(function, MATRIX, ROW, 2.0, dynamic=dynamic)
    assert [result.producer.operands[0].ndim for result in graph.results] == [1, 0]


def test_transposes_around_work_cancel():
    def function(x, y):
        return transpose(multiply(add(transpose(x, [1, 0]), transpose(y, [1, 0])), 3), [1, 0])

    assert text(optimised(function, MATRIX, MATRIX)) == (
        "|%0, %1| %2 = add(%0, %1); %3 = view<[3, 4], []>(3.0); %4 = multiply(%2, %3); return %4"
    )


def test_a_repeated_element_is_read_before_later_updates():
    def function(x, line):
        pivot = view(x, Window((), (2, 2)))
        changed = update(x, row(2), line)
        return changed, multiply(line, pivot)

    assert kinds(optimised(function, MATRIX, ROW)) == ["View", "Update", "View", "multiply"]


def test_reads_and_writes_see_through_updates():
    def function(x, line):
        changed = update(update(x, row(0), line), row(1), apply("negative", line))
        return view(changed, row(0))

    assert text(optimised(function, MATRIX, ROW)) == "|%0, %1| return %1"
    graph = optimised(lambda x, line: view(update(x, row(0), line), row(2)), MATRIX, ROW)
    assert text(graph) == "|%0, %1| %2 = view<[4], [2, i0]>(%0); return %2"


def test_an_old_version_is_not_kept_alive_past_its_update():
    def function(x, line):
        changed = update(x, row(0), line)
        return changed, view(changed, row(2))

    graph = optimised(function, MATRIX, ROW)
    assert graph.results[1].producer.operands[0] is graph.results[0]


def test_only_the_last_write_to_a_window_stays():
    def function(x, line):
        for _ in range(3):
            x = update(x, row(1), add(view(x, row(1)), line))
            x = update(x, row(1), view(x, row(1)))
        return x

    assert kinds(optimised(function, MATRIX, ROW)) == ["View", "add", "add", "add", "Update"]


@pytest.mark.parametrize(("fast_math", "adds"), [(False, 1), (True, 0)])
def test_sparse_gradients_accumulate_in_place_where_that_is_exact(fast_math, adds):
    def function(x, line):
        parts = [update(build.zeros(x.type), row(at), line, "add") for at in range(3)]
        return add(x, add(add(parts[0], parts[1]), parts[2]))

    def dense_first(x, line):
        return add(x, update(build.zeros(x.type), row(0), line, "add"))

    assert kinds(optimised(function, MATRIX, ROW)) == ["View", "Update", "Update", "Update", "add"]
    x = np.ones((3, 4)) if fast_math else MATRIX
    assert kinds(optimised(dense_first, x, ROW, fast_math=fast_math)).count("add") == adds


@pytest.mark.parametrize("combine", ["add", "multiply", "maximum"])
@pytest.mark.parametrize("rows", [0, 1])
def test_trivial_reductions_go(combine, rows):
    graph = optimised(lambda x: build.reduce(combine, x, [0]), MATRIX[:rows])
    assert "Reduce" not in kinds(graph)


def test_a_batch_with_one_right_operand_is_one_product_with_its_epilogue():
    def function(x, weights, bias):
        return add(MatMul()(x, broadcast(weights, (2, 4, 3))), broadcast(bias, (2, 3, 3)))

    assert text(optimised(function, WHOLE, WHOLE[0].T, np.arange(3))) == (
        "|%0, %1, %2| %3 = reshape<[6, 4]>(%0); %4 = matmul(%3, %1); "
        "%5 = view<[6, 3], [i1]>(%2); %6 = add(%4, %5); "
        "%7 = view<[2, 3, 3], [3*i0 + i1, i2]>(%6); return %7"
    )


def test_a_transposed_product_is_the_swapped_product():
    graph = optimised(lambda a, b: transpose(MatMul()(a, b), [1, 0]), WHOLE[0], WHOLE[1].T[:, :2])
    assert kinds(graph) == ["View", "View", "MatMul"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("combine", ["add", "minimum"])
def test_a_masked_reduction_does_not_compact(combine, dynamic):
    def function(x):
        chosen = masked(x, apply("greater", x, 0))
        return build.reduce(combine, multiply(chosen, add(chosen, 1)))

    found = kinds(optimised(function, MATRIX, dynamic=dynamic))
    assert "Nonzero" not in found
    assert found.count("Reduce") == 1


def test_a_masked_assignment_is_one_select():
    def function(x):
        work = apply("negative", masked(x, apply("signbit", x)))
        mask = apply("signbit", x)
        positions = mask_positions(mask)
        step = dims.minimum(work.shape[0] - 1, 1)  # 0 if one element is to be repeated.
        work = view(work, Window(positions.shape, (step * dims.axis(0),)))
        return reshape(Scatter()(flattened(x, mask), work, positions), x.shape)

    assert text(optimised(function, MATRIX)) == (
        "|%0| %1 = signbit(%0); %2 = negative(%0); %3 = select(%1, %2, %0); return %3"
    )


def test_a_mask_may_select_rows():
    def function(x, mask):
        return build.reduce("maximum", masked(x, mask), [0])

    assert "Nonzero" not in kinds(optimised(function, MATRIX, np.array([True, False, True])))
