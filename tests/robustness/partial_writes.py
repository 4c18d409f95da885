"""Programs that write part of an array whose other elements lie in read-only pages.

A store to one of those ends the process, so this runs as a script. The pages meet inside a vector.
"""

import ctypes
import mmap
import sys

import numpy as np

import numfuse as nf

EDGE = 12  # So many elements at each end may not be stored to.
INNER = slice(EDGE, -EDGE)
PROGRAMS = {}


def guarded(dtype):
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    margin = EDGE * np.dtype(dtype).itemsize
    array = memory[mmap.PAGESIZE - margin : 2 * mmap.PAGESIZE + margin].view(dtype)
    array[:] = np.random.default_rng(0).integers(0, 2 if dtype is bool else 50, len(array))
    for page in (0, 2):
        start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert not ctypes.CDLL(None).mprotect(start, mmap.PAGESIZE, mmap.PROT_READ)
    return array


def program(dtype=float, seen=lambda a: a, is_quick=False, **options):
    """The function gets `seen(array)`, a mask that is false at the ends, and the number 3."""

    def register(function):
        PROGRAMS[function.__name__] = function, dtype, seen, is_quick, options
        return function

    return register


def rows(a):
    return a.reshape(-1, 4)


@program(is_quick=True)
def mask_then_element(a, m, n):
    a[m] += 1
    a[20] = total = a.sum()
    a[m & (a > 9)] = total


@program(np.float32, rows, is_quick=True)
def mask_of_rows(a, m, n):
    a[m[:, 0]] += 1


@program(seen=rows)
def mask_of_a_column(a, m, n):
    a[m[:, 0], 1] = 7
    a[:, 2][m[:, 1]] *= 2


@program(seen=rows)
def mask_of_a_transpose(a, m, n):
    a.T[m.T] = 1
    a.ravel()[m.ravel()] += 2


@program(dynamic_axes={"a": {0: "n"}, "m": {0: "n"}})
def mask_of_any_length(a, m, n):
    a[m] = 1
    a[::-1][m[::-1]] += 1
    a[::n][m[::n]] += 1


@program(bool, is_quick=True)
def mask_of_bools(a, m, n):
    a[m & a] = False
    a[m & ~np.roll(m, 1)] = True


@program(np.int16)
def where_and_friends(a, m, n):
    np.add(a, 1, out=a, where=m)
    np.copyto(a, a * 2, where=m)
    np.putmask(a, m & (a > 30), np.array([1, 2], a.dtype))
    np.place(a, m & (a > 20), np.array([3, 4], a.dtype))


@program(is_quick=True)
def mask_that_reads_neighbours(a, m, n):
    np.copyto(a[1:], a[:-1], where=m[1:])
    np.copyto(a, a[::-1], where=m)


@program()
def mask_of_a_view_twice(a, m, n):
    view = a[1:]
    view[m[1:]] += 1
    total = a.sum()
    view[m[1:] & (view > 9)] = total


@program(is_quick=True)
def old_contents_are_needed(a, m, n):
    old = a.copy()
    a[m] = 0
    return a - old


@program()
def old_contents_outlive_a_loop(a, m, n):
    old = a.copy()
    for i in range(n):
        a[20 + i] += 1
    return old, a.copy()


@program(is_quick=True)
def mask_of_a_slice_with_values(a, m, n):
    a[2:100][m[2:100]] = np.cumsum(a[m])[: m[2:100].sum()]


@program(seen=rows)
def scatter_through_a_view(a, m, n):
    np.put(a[1:50], [20, 30], [1, 2])
    a[1:50].ravel()[30:40] = 3
    np.fill_diagonal(a[3:], 9)


@program(seen=rows)
def scatter_through_a_transpose(a, m, n):
    a.T[m.T] = np.arange(m.sum())


@program(is_quick=True)
def conditional_store(a, m, n):
    for i in range(len(a)):
        if m[i]:
            a[i] += 1


@program(np.int64, is_quick=True)
def conditional_recurrence(a, m, n):
    for i in range(1, len(a)):
        if m[i]:
            a[i] = min(a[i - 1], a[i] * 3 + a[i] * a[i] - 7) + 1


@program(is_quick=True)
def conditional_accumulation(a, m, n):
    for i in range(len(a)):
        for j in range(20):
            if m[i]:
                a[i] += j


@program()
def masked_passes(a, m, n):
    for j in range(9):
        a[m] += j


@program()
def one_stencil(a, m, n):
    a[INNER] = a[EDGE - 1 : -EDGE - 1] + a[EDGE + 1 : -EDGE + 1]


@program(is_quick=True)
def stencil_in_a_loop(a, m, n):
    for _ in range(n):
        a[INNER] = a[EDGE - 1 : -EDGE - 1] + a[EDGE + 1 : -EDGE + 1]


@program(dynamic_axes={"a": {0: "n"}, "m": {0: "n"}})
def masked_stencil_in_a_loop(a, m, n):
    for _ in range(n):
        np.copyto(a, a[::-1] + 1, where=m)


@program()
def two_arrays_take_turns(a, m, n):
    b = a * 2
    for _ in range(n):
        a[INNER] = b[EDGE - 1 : -EDGE - 1] + 1
        a, b = b, a
    return a.sum()


@program()
def writes_that_do_not_happen(a, m, n):
    old = a.copy()
    for _ in range(n - 3):
        a[:] = a[::-1] + 1
    if n > 3:
        a[:] = old + 1
    return old


@program(seen=lambda a: a[:1].reshape(()))
def no_axes(a, m, n):
    if n > 3:
        a[...] = 1


@program(seen=rows)
def product_into_a_slice(a, m, n):
    a[3:-3] = np.tile(a[3:-3], 8) @ np.ones((32, 4))


@program(seen=lambda a: a[EDGE + 1 : -EDGE + 1].view(complex), is_quick=True)
def real_parts(z, m, n):
    z.real += 1
    z.real[-1] = 5
    z.real[z.imag > -1] *= 2


@program(complex)
def mask_of_complex_numbers(a, m, n):
    a[m] *= 1j
    a.imag[m] += 1


@program(np.uint32)
def views_under_other_dtypes(a, m, n):
    a.view(np.float32)[m] = 1
    a.view(np.uint64)[10] = 1
    a.view(np.uint8)[100] = 1


@program(seen=lambda a: a[::2], is_quick=True)
def strided_argument(a, m, n):
    a[m] += 1


@program(">f8")
def byte_swapped_argument(a, m, n):
    a[INNER] += 1


@program(seen=lambda a: (a[:-1], a[1:]))
def overlapping_arguments(pair, m, n):
    np.copyto(pair[0], pair[1], where=m[0])


@program(backend="reference", is_quick=True)
def interpreted(a, m, n):
    a[m] += 1


@program(seen=rows, mesh=nf.Mesh({"x": 2}), in_shardings=(nf.P(None, "x"), nf.P(None, "x"), None))
def sharded_by_columns(a, m, n):
    a[m] += 1


@program(mesh=nf.Mesh({"x": 2}), in_shardings=(nf.P("x"), nf.P("x"), None))
def sharded_stencil(a, m, n):
    for _ in range(n):
        a[INNER] = a[EDGE - 1 : -EDGE - 1] + a[EDGE + 1 : -EDGE + 1]


@program(backend="xla")
def through_stablehlo(a, m, n):
    a[m] = 1


def run(name):
    function, dtype, seen, _, options = PROGRAMS[name]
    got = guarded(dtype)
    want = got.copy()
    mask = np.zeros(len(got), bool)
    mask[INNER] = np.random.default_rng(1).random(len(got) - 2 * EDGE) < 0.5
    mask = mask if function is real_parts else seen(mask)
    expected = function(seen(want), mask, 3)
    function(seen(guarded(dtype)), mask, 3)  # NumPy itself keeps to the page.
    found = nf.jit(function, strict=True, **options)(seen(got), mask, 3)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_equal(found, expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, flush=True)
        run(name)
