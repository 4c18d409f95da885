"""What the CPU back end fuses, stores, copies and does in place."""

import numpy as np
import pytest
from backends.cpu import programs
from backends.cpu.graphs import check, loop, trace
from backends.cpu.programs import get, put

from numfuse.backends.cpu.backend import CPU
from numfuse.ir import dims
from numfuse.ir.graph import Region, building, emit
from numfuse.ir.types import INDEX_SCALAR
from numfuse.loops.ir.program import Kernel, Repeat, walk
from numfuse.loops.passes.buffers import Lifetime, pack
from numfuse.loops.pipeline import lower
from numfuse.ops import build
from numfuse.ops.control import If


def normal(*shape, dtype="f8"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def sizes_inside_loops(function, *arguments):
    """The domain of each array kernel that runs inside a loop."""
    program = lower(trace(function, arguments)[0])
    outermost = [step for step in program.body.steps if isinstance(step, Repeat)]
    kernels = [step for item in outermost for step in walk(item.body) if isinstance(step, Kernel)]
    return [nest.sizes for kernel in kernels for nest in kernel.nests if nest.sizes]


@pytest.mark.parametrize("dynamic", [(), (301,), (301, 203)])
def test_row_programs_are_one_kernel_without_temporaries(dynamic):
    x, row = normal(301, 203, dtype="f4"), normal(203, dtype="f4")
    for function, arguments in ((programs.softmax, [x]), (programs.layer_norm, [x, row, row])):
        executable = check(function, *arguments, dynamic=dynamic, tolerance=8)
        assert (executable.kernels, executable.temp_bytes) == (1, 0)


def test_broadcast_pairs_are_never_stored():
    forces = check(programs.forces, normal(150, 3), normal(150), tolerance=64)
    nearest = check(programs.nearest, normal(1001, 16), normal(32, 16), tolerance=8)
    # Each first transposes the small array that it reads over and over.
    assert [(item.kernels, item.temp_bytes) for item in (forces, nearest)] == [(2, 3648), (2, 4096)]


def test_one_long_row_is_threaded():
    graph, _ = trace(programs.softmax, [normal(1, 300_000)])
    assert CPU().as_text(graph, "llvm").count("call void @numfuse_parallel") == 3


def test_attention_keeps_one_matrix_of_scores():
    executable = check(programs.attention, *[normal(3, 40, 16)] * 3, tolerance=64)
    assert executable.temp_bytes == 3 * 40 * 40 * 8


def test_identical_layers_are_emitted_once():
    def functions(layers):
        def network(x, weights, bias):
            for _ in range(layers):
                x = programs.dense(programs.layer_norm(x, bias, bias), weights, bias)
            return x

        graph, _ = trace(network, [normal(64, 96), normal(96, 96), normal(96)])
        return CPU().as_text(graph, "llvm").count("\ndefine ")

    assert functions(8) == functions(3)


def test_long_chains_compile():
    def chain(x, y):
        for _ in range(2000):
            x, y = build.add(x, x if x is y else y), build.subtract(y, 1)
        return x

    check(lambda x, y: chain(x, y), np.array(1.0), np.array(2.0))
    graph, _ = trace(chain, [normal(5), normal(5)])
    assert len(lower(graph).body.steps) < 200


def test_chained_stencils_do_not_multiply():
    def smooth(x):
        for _ in range(20):
            length = x.shape[0] - 2
            x = build.add(build.add(get(x, (0, length)), get(x, (1, length))), get(x, (2, length)))
        return x

    assert check(smooth, normal(100)).kernels <= 20


def test_sibling_updates_share_a_pass():
    arguments = normal(32), normal(32), np.array(20)
    check(programs.oscillators, *arguments, tolerance=16)
    assert sizes_inside_loops(programs.oscillators, *arguments) == [(32,), (32,)]


@pytest.mark.parametrize("steps", [0, 3, 4])
def test_stencil_in_a_loop_takes_one_pass(steps):
    arguments = normal(30, 41), np.array(steps)
    check(programs.heat, *arguments, writes={0: 0})
    assert sizes_inside_loops(programs.heat, *arguments) == [(41,), (28,), (28, 39)]


def test_element_loops_copy_nothing():
    a, b = (np.random.default_rng(seed).integers(0, 4, 12 + seed) for seed in (0, 1))
    check(programs.edit_distance, a, b)
    assert sizes_inside_loops(programs.edit_distance, a, b) == []
    matrix = normal(20, 20) @ normal(20, 20).T + 20 * np.eye(20)
    check(programs.cholesky, matrix, tolerance=16)
    sizes = sizes_inside_loops(programs.cholesky, matrix)
    assert sizes and not any(isinstance(length, int) for shape in sizes for length in shape)


def test_earlier_view_is_stored_in_place_of_its_base():
    def reverse_rows(a):
        def exchange(i, a):
            upper, lower = get(a, i, (0, 9)), get(a, 19 - i, (0, 9))
            return [put(put(a, lower, i, (0, 9)), upper, 19 - i, (0, 9))]

        return loop(10, exchange, a)

    check(reverse_rows, normal(20, 9))
    assert set(sizes_inside_loops(reverse_rows, normal(20, 9))) == {(9,)}


@pytest.mark.parametrize("length", [10, 99])
def test_overlapping_update_reads_old_values(length):
    def difference(x):
        return put(x, build.subtract(get(x, (1, length)), get(x, (0, length))), (1, length))

    check(difference, normal(100), writes={0: 0})


@pytest.mark.parametrize("dynamic", [(), (50,)])
@pytest.mark.parametrize("steps", [2, 3])
def test_swapped_arguments_end_in_their_homes(steps, dynamic):
    def exchange(u, v, steps):
        return loop(steps.dim, lambda _, u, v: [v, u], u, v)

    arguments = normal(50), normal(50) + 1, np.array(steps)
    check(exchange, *arguments, writes={0: 0, 1: 1}, dynamic=dynamic)
    check(exchange, *arguments, writes={1: 0}, dynamic=dynamic)
    assert sizes_inside_loops(exchange, *arguments) == []


def test_stacks_push_and_pop_in_place():
    def work(row):
        def outer(i, pile):
            def push(j, pile):
                top = build.broadcast(
                    build.add(row, build.cast(build.dim_value(j), row.dtype)), (1, 7)
                )
                return [build.concatenate([pile, top], 0)]

            def pop(_, pile):
                return [get(pile, (0, dims.maximum(pile.shape[0] - 1, 0)), (0, 7))]

            return loop(i % 3, pop, *loop(i, push, pile, growing=[0]), growing=[0])

        return loop(25, outer, build.full((0, 7), 0, row.dtype), growing=[0])

    check(work, normal(7))
    assert sizes_inside_loops(work, normal(7)) == [(7,)]


def test_branches_push_and_update_in_place():
    def work(a, row):
        def step(i, pile, a):
            before = get(a, i, (0, 7))

            def side(pile, a):
                with building(Region()) as region:
                    pile, a = pile(), a()
                    region.results = [build.dim_value(pile.shape[0]), pile, a]
                return region

            sides = [
                side(lambda: pile, lambda: a),
                side(
                    lambda: build.concatenate([pile, build.broadcast(before, (1, 7))], 0),
                    lambda: put(a, build.add(before, row), 19 - i, (0, 7)),
                ),
            ]
            types = (INDEX_SCALAR, pile.type.with_shape((dims.result(0), 7)), a.type)
            return emit(If(types), [build.apply("less", get(a, i, 0), 0)], sides).results[1:]

        return loop(20, step, build.full((0, 7), 0, a.dtype), a, growing=[0])

    check(work, normal(20, 7), normal(7))
    assert set(sizes_inside_loops(work, normal(20, 7), normal(7))) == {(7,)}


def test_packing_keeps_live_buffers_apart():
    numbers = np.random.default_rng(0)
    starts, sizes = numbers.integers(0, 100, 80).tolist(), numbers.integers(1, 999, 80).tolist()
    offsets, total = pack([Lifetime(start, start + 9) for start in starts], sizes)
    assert total < sum(sizes) / 2
    for moment in range(110):
        live = sorted((offsets[at], sizes[at]) for at in range(80) if 0 <= moment - starts[at] <= 9)
        ends = [0, *(offset + size for offset, size in live)]
        assert all(
            end <= offset for end, (offset, _) in zip(ends, [*live, (total, 0)], strict=True)
        )
