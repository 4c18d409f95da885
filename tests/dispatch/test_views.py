"""On the CPU a view is used where it lies, and is packed only where that pays."""

import threading
import tracemalloc
import types

import numpy as np
import pytest
from harness import agree, assert_same, check
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import numfuse as nf

WARM = 5  # Calls, after which a guard program serves the next.
LONG = 200_000
COLUMN = np.zeros((LONG, 3))[:, 1]


def table(*shape, dtype=float):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape) % 23


def peak_bytes(fast, *arguments):
    """The most of any call after the first, through Python and through a guard program."""
    fast(*arguments)
    tracemalloc.start()
    try:
        peaks = []
        for _ in range(WARM):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            fast(*arguments)
            peaks.append(tracemalloc.get_traced_memory()[1] - before)
        return max(peaks[0], peaks[-1])  # One in between builds the guard program.
    finally:
        tracemalloc.stop()


def loops(function, *arguments, **options):
    return nf.jit(function, strict=True, **options).lower(*arguments).as_text("loops")


def bump(x, i):
    x[i] += 1


def bump_global(i):
    COLUMN[i] += 1


def bump_attribute(state, i):
    state.x[i] += 1


def clear_if(x, i):
    if i < 0:
        x[:] = 0
    x[i] += 1


def normalise_if(x, i):
    return ((x - x.mean()) / x.std()).max() if i < 0 else x[i]


def bump_some(x, count):
    for i in range(1, count):
        x[i] += x[i - 1]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (bump, (COLUMN, 5)),
        (bump, (np.zeros((LONG, 5))[::-1, 1:3], 5)),
        (bump_global, (5,)),
        (bump_attribute, (types.SimpleNamespace(x=COLUMN), 5)),
        (clear_if, (COLUMN, 5)),
        (bump_some, (COLUMN, 5)),
        (lambda w: w.max(axis=1).sum(), (sliding_window_view(np.ones(2000), 200),)),
        (lambda x: x.sum(), (np.broadcast_to(np.ones(500), (500, 500)),)),
        (nf.grad(lambda a, x: (a * x).sum()), (2.0, COLUMN)),
        (nf.vmap(lambda w: w.std()), (sliding_window_view(np.ones(2500), 2000),)),
    ],
)
def test_a_view_is_not_copied(function, arguments):
    fast = nf.jit(function, strict=True)
    assert peak_bytes(fast, *arguments) < LONG / 2
    assert fast.lower(*arguments).cost_analysis().temp_bytes < 8 * LONG or function is clear_if


def test_only_the_branch_that_rereads_a_view_packs_it():
    before, after = loops(normalise_if, COLUMN, 5).split(" if ")
    assert "kernel" not in before and "3*i0" in after
    agree(nf.jit(normalise_if, strict=True), normalise_if, table(9, 3)[:, 1], -1)
    assert "kernel" not in loops(clear_if, COLUMN, 5).split(" if ")[0]


def reread(x, steps):
    y = np.zeros(x.shape)
    for _ in range(steps):
        y = y / 2 + x
    return y


def relax(x, steps, at):
    for _ in range(steps):
        x[1:4] = (x[2:5] + x[:3]) / 2
        x[:5] *= 0.5
    return x[at]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(reread, (50,)), (relax, (50, 0)), (lambda x: x[:, None] @ x[None] @ x, ())],
)
def test_a_view_that_is_reread_is_packed(function, arguments):
    column = table(8, 7)[:, 2]
    check(function, column, *arguments)
    assert "7*i" not in loops(function, column, *arguments).partition("repeat")[2].split("yield")[0]


def test_a_loop_over_slices_packs_unless_they_are_known_to_be_short():
    def front(x, length):
        return sum((x[:length] * step).sum() for step in range(50))

    def middle(x, start):
        return sum((x[start:-start] * step).sum() for step in range(50))

    def nearby(x, start):
        return sum(x[start + step : start + step + 10].sum() for step in range(50))

    for function, packs in ((front, True), (middle, True), (nearby, False)):
        assert ("3*" not in loops(function, COLUMN, 9).partition("repeat")[2]) == packs


def test_a_window_is_not_expanded_to_be_reread():
    def nearest(windows, patterns):
        return ((windows[None] - patterns[:, None]) ** 2).sum(axis=2).min()

    windows = sliding_window_view(table(LONG), 3)
    lowered = nf.jit(nearest, strict=True).lower(windows, table(40, 3))
    assert lowered.cost_analysis().temp_bytes < windows.nbytes


def shift(x):
    x[:] = x[::-1] * 2
    return x.copy()


def exchange(x, y):
    x[:], y[:] = y.copy(), x.copy()


def flat_write(x):
    x.flat[3] = 7
    return x.reshape(-1).cumsum(), np.sort(x, axis=0), x.T @ x, x[1:]


def product_into(x, y):
    x[:] = y @ y.T @ y


def grow(x, y):
    z = x[: int(y[0, 0]) % 3].copy()
    for _ in range(3):
        z = np.concatenate([z, y])
    x[:] = z[:4]


VIEWS = {
    "rows": lambda t: t[::2, :3],
    "reversed": lambda t: t[7::-2, 8::-3],
    "turned": lambda t: t.T[1:5, ::3],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("function", [shift, exchange, flat_write, product_into, grow])
def test_a_write_leaves_the_rest_of_the_table_alone(function, view):
    fast, count = nf.jit(function, strict=True), function.__code__.co_argcount
    for _ in range(WARM):
        got, want = ([table(8, 9), table(8, 9) + 1][:count] for _ in range(2))
        assert_same(fast(*map(view, got)), function(*map(view, want)))
        assert_same(got, want)


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "c8", "c16", ">f8"])
def test_any_dtype(dtype):
    def spread(x, y):
        x[1:][y[1:] != 0] = y[0]

    check(spread, table(40, 3, dtype="i8").astype(dtype)[:, 1], table(40).astype(dtype)[::-1])


@pytest.mark.parametrize("spare", ["f8", "f4", "i1"])
def test_a_field_of_records(spare):
    records = np.zeros(9, [("z", "c16"), ("spare", spare)])
    nf.jit(bump, strict=True)(records["z"], 4)
    assert records["z"].nonzero()[0] == [4] and not records["spare"].any()


def test_columns_of_many_tables_share_their_code():
    fast = nf.jit(shift, strict=True)
    for width in range(2, 30):
        agree(fast, shift, table(width + 3, width)[:, 1])
    assert fast.cache_info().compiles == 2


def test_dynamic_axes():
    fast = nf.jit(flat_write, strict=True, dynamic_axes={"x": {0: "n"}})
    for length in range(3, 9):
        agree(fast, flat_write, table(length, 5)[::-1, 1:3])
    assert fast.cache_info().compiles == 1


def test_strides_that_come_to_overlap_are_noticed():
    @nf.jit(strict=True)
    def fast(x):
        x += 1
        return x.sum()

    for width in range(5, 12):
        fast(np.zeros((4, width))[:, :4])
    with pytest.raises(nf.CaptureError, match="`x`, whose elements share memory"):
        fast(as_strided(np.zeros(10), (4, 4), (16, 8)))
    assert fast.cache_info().compiles == 2


@pytest.mark.parametrize("strides", [(8, 8), (0, 8), (8, 0)])
def test_a_write_is_seen_through_elements_that_share_its_memory(strides):
    def mark(x):
        x[1, 1] = 5.0
        return x.sum()

    with pytest.warns(nf.HostCallWarning, match="share memory"):
        agree(nf.jit(mark), mark, np.ndarray((3, 3), float, np.zeros(5), 0, strides))


def test_a_slice_of_a_run_time_stride_keeps_its_order():
    def spaced(x):
        return (x[:, ::30] * 2).flags.f_contiguous

    fast = nf.jit(spaced, strict=True)
    for width in (40, 41, 100):
        agree(fast, spaced, table(3, width)[:, 1:])


def test_overlapping_parts_of_a_column_lie_in_that_column_alone():
    def smooth(later, earlier, at):
        for _ in range(3):
            later[:] = (later + earlier[::-1]) / 2
        return earlier[at], later[::2]

    column = table(9, 50)[::-1, 7]
    for at in (2, 99):
        fast = check(smooth, column[1:], column[:-1], at)
    assert fast.lower(column[1:], column[:-1], 0).cost_analysis().temp_bytes < 8 * 50


def test_other_columns_of_a_table_are_apart_and_its_rows_are_not(monkeypatch):
    @nf.jit(strict=True)
    def add(x, y):
        x += y

    got, want = table(6, 6), table(6, 6)
    for _ in range(WARM):
        add(got[:, :2], got[::-1, 2:4])
    with monkeypatch.context() as patch:
        patch.setattr("numfuse.frontend.program.Program.matches", None)  # No Python guard runs.
        add(got[:, :2], got[::-1, 4:])
    for start in (*[2] * WARM, 4):
        want[:, :2] += want[::-1, start : start + 2]
    for left, right in ((0, 1), (1, 0), (2, 2)):
        add(got[:, left : left + 2], got[::-1, right : right + 2])
        want[:, left : left + 2] += want[::-1, right : right + 2]
    assert_same(got, want)


def fail_late(state, x, at):
    x[1] = 5
    state.before, state.same = x.copy(), state.other.copy()
    x[at] = 6
    x[2] = 7


def test_a_call_that_fails_has_stored_what_came_before():
    fast = nf.jit(fail_late, strict=True)
    for at in [*[0] * WARM, 99]:
        state = types.SimpleNamespace(other=table(4, 3)[::-1, 0], before=None, same=None)
        agree(fast, fail_late, state, table(6, 3)[:, 2], at)


def test_a_failure_in_the_first_iteration_stores_what_that_did():
    def fill(a, b, p, i):
        for k in range(len(a) - 1, -1, -1):
            p[()] = b[k]
            a[k] = b[k + i]

    check(fill, table(40), table(40) + 30, table(40, 9)[:, ::3], 4)


@pytest.mark.parametrize("view", [lambda t: t[:, 1], lambda t: t.ravel()[:8]])
def test_a_failure_in_a_copy_keeps_what_another_thread_has_written(view):
    def work(x, steps, at):
        for _ in range(steps):
            x[:7] = x[:7][::-1] * 0.5
        nf.host_call(meddle, None)
        return x[at]

    def meddle():
        holder[0].put(7, 99)

    got, want, holder = table(8, 3), table(8, 3), []
    for function, whole in ((nf.jit(work), got), (work, want)):
        holder[:] = [types.SimpleNamespace(put=view(whole).__setitem__)]
        with pytest.raises(IndexError):
            function(view(whole), 9, 99)
    assert_same(got, want)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_replay_restores_only_the_view():
    def fill(x, k):
        x[2] += 1
        return 2**k

    fast, whole, done = nf.jit(fill), np.zeros((4, 500)), threading.Event()
    threading.Thread(target=done.wait).start()  # With another thread about, a replay runs twice.
    try:
        assert [fast(whole[::-1, 1], k) for k in (1, -1, 2)] == [2, 0.5, 4]
    finally:
        done.set()
    assert whole[1, 1] == 3 == whole.sum()
