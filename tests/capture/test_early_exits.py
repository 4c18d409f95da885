"""However a call ends, all that the caller can reach is as Python would have left it."""

import math
import types

import numpy as np
import pytest
from harness import BACKENDS, agree, check, duplicate

import numfuse as nf
from numfuse.capture.snapshots import Snapshots


class Trainer:
    def __init__(self):
        self.w, self.moment, self.steps, self.log = np.zeros(2), np.zeros(2), 0, []


def raises_as_python(function, *args, calls=1, **options):
    """The harness compares the arguments afterwards. From the fourth call on, no Python runs."""
    with pytest.raises(Exception) as expected, np.errstate(all="ignore"):
        function(*duplicate(args))
    for backend in BACKENDS:
        fast = nf.jit(function, backend=backend, **{"strict": True, **options})
        for _ in range(calls):
            agree(fast, function, *args)
    return fast, expected.value


def guarded_update(w, slope):
    new = w - 0.1 * slope
    if not np.isfinite(new).all():
        raise FloatingPointError("skip this batch")
    w[:] = new


def edited_copy(u, at):
    v = u.copy()
    for i in range(len(v)):
        v[i] += 1
    v[at] = 0
    u[:] = v


def fill_then_read(x, at):
    x[:] = 5
    return x[at]


def between_two_writes(x, at):
    x += 1
    first = x[at]
    x *= first


def restored_later(x, at):
    kept = x.copy()
    x[1:] = 0
    first = x[at]
    x[:] = kept
    return first


def swapped(u, v, at):
    for step in range(5):
        v[1:-1] = (u[2:] + u[:-2]) / 2 + u[at + step]
        u, v = v, u


def always(x, at):
    x[at % 2] = 7
    return x.missing


@pytest.mark.parametrize("function", [edited_copy, fill_then_read, between_two_writes])
@pytest.mark.parametrize("layout", [slice(None), slice(None, None, -2)])
def test_an_array_has_the_writes_before_a_bad_index_and_no_others(function, layout):
    raises_as_python(function, np.arange(16.0)[layout], 99, calls=5)


@pytest.mark.parametrize("function", [restored_later, always])
def test_a_write_that_the_result_would_not_show_is_kept(function):
    raises_as_python(function, np.arange(8.0), 99)


def test_a_rejected_update_is_not_written():
    raises_as_python(guarded_update, np.ones(8), np.full(8, np.nan), calls=5)


@pytest.mark.parametrize("at", [4, 5, 8])
def test_swapped_buffers_keep_their_own_contents(at):
    raises_as_python(swapped, np.arange(8.0) ** 2, np.ones(8), at)


def test_overlapping_arguments_get_their_writes():
    def function(a, b, at):
        a += 1
        b[0] = b[at]

    x = np.arange(8.0)
    raises_as_python(function, x[:5], x[3:], 9)


def train(trainer, data):
    for value in data:
        if value < 0:
            raise ValueError("bad batch")
        trainer.w = trainer.w + value
        trainer.moment += 1
        trainer.steps += 1
        trainer.log.append(value)


def test_attributes_lists_and_counters_keep_their_progress():
    raises_as_python(train, Trainer(), np.where(np.arange(100) == 90, -1.0, 1.0), calls=5)


def test_attributes_that_share_memory_still_do():
    def function(state, x, at):
        state.both = np.zeros(4)
        state.tail, state.given = state.both[2:], x[1:]
        return x[at]

    for backend in BACKENDS:
        state, x = types.SimpleNamespace(), np.zeros(3)
        with pytest.raises(IndexError):
            nf.jit(function, backend=backend, strict=True)(state, x, 7)
        state.tail[:], state.given[:] = 1, 2
        assert (list(state.both), list(x)) == ([0, 0, 1, 1], [0, 2, 2])


def test_a_flag_that_is_set_for_a_while_stays_set():
    def function(state, x, at):
        state["busy"] = True
        found = x[at]
        state["busy"] = False
        return found

    raises_as_python(function, {"busy": False}, np.zeros(3), 7)


COUNT = 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_globals_and_closures_keep_their_progress(backend, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 0)
    total = 0.0

    def function(x, n):
        global COUNT
        nonlocal total
        for i in range(n):
            COUNT += 1
            total += float(x[i])

    with pytest.raises(IndexError):
        nf.jit(function, backend=backend, strict=True)(np.ones(30), 50)
    assert (COUNT, total) == (31, 30.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_host_call_that_raises_is_an_exit_and_is_made_once(backend):
    seen = []

    def report(step):
        seen.append(int(step))
        if step == 3:
            raise OSError("the disk is full")
        return np.float64(step)

    def function(trainer):
        for step in range(20):
            trainer.moment += nf.host_call(report, nf.ArraySpec((), np.float64), step)
            trainer.steps += 1

    trainer = Trainer()
    with pytest.raises(OSError, match="full"):
        nf.jit(function, backend=backend)(trainer)
    assert (seen, trainer.steps, list(trainer.moment)) == ([0, 1, 2, 3], 3, [3, 3])


def test_a_check_inside_a_gradient_is_an_exit():
    def function(trainer, labels):
        for label in labels:
            trainer.steps += 1
            trainer.w -= nf.grad(lambda w: w[label] * 2.0)(trainer.w)  # noqa: B023

    for backend in BACKENDS:
        trainer = Trainer()
        with pytest.raises(IndexError):
            nf.jit(function, backend=backend, strict=True)(trainer, np.array([0, 1, 1, 2, 0]))
        assert (trainer.steps, list(trainer.w)) == (4, [-2, -4])


def roots(x):
    for i in range(len(x)):
        x[i] = math.sqrt(x[i])


def growth(x):
    for i in range(len(x)):
        x[i] = math.exp(-800 * x[i]) + 1


def two_faults(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = 1 / float(x[i] - 3)
        out[i] += math.sqrt(x[i])
    return out


@pytest.mark.parametrize("function", [roots, growth, two_faults])
def test_a_loop_that_is_a_kernel_stops_where_python_would(function):
    x = np.full(5000, 4.0)
    x[1000], x[3000] = -1, 3
    fast, _ = raises_as_python(function, x)
    assert "kernel" in fast.lower(x).as_text("loops")
    check(function, np.full(500, 4.0))


def test_a_bounds_check_that_left_its_loops_still_fails_in_its_turn():
    def function(a, rows, columns):
        for i in range(rows):
            for j in range(columns):
                a[i, j] += i + j

    for rows, columns in [(30, 9), (9, 30)]:
        fast, expected = raises_as_python(function, np.zeros((20, 20)), rows, columns)
        with pytest.raises(IndexError) as found:
            fast(np.zeros((20, 20)), rows, columns)
        assert str(found.value) == str(expected)
    assert "kernel" in fast.lower(np.zeros((20, 20)), 9, 9).as_text("loops")


def test_the_first_of_two_faults_is_the_one_raised():
    def search(x, n):
        for i in range(n):
            if x[i] > 0:
                raise LookupError("found")

    _, error = raises_as_python(search, np.arange(-5.0, 5.0), 11)
    assert type(error) is LookupError
    with pytest.raises(LookupError, match="found"):
        nf.jit(search, backend=BACKENDS[-1])(np.arange(-5.0, 5.0), 11)


def test_a_loop_that_threads_share_stops_where_python_would():
    def function(y, starts, columns, x):
        for row in range(len(y)):
            for at in range(starts[row], starts[row + 1]):
                y[row] += x[columns[at]]

    rows, length = 20_000, 40
    columns = np.zeros(rows * length, int)
    columns[[15_000 * length + 7, 15_500 * length]] = 50, 60
    y, fast = np.ones(rows), nf.jit(function, strict=True)
    with pytest.raises(IndexError, match="index 50"):
        fast(y, np.arange(rows + 1) * length, columns, np.ones(5))
    assert list(y) == [length + 1] * 15_000 + [8] + [1] * 4999


def test_changes_that_cannot_be_stored_are_not_lost_in_silence():
    def function(state, x, at):
        x[0] = 1
        state.items = iter([1, 2])
        found = x[at]
        state.items = None
        return found

    x, fast = np.zeros(3), nf.jit(function, strict=True)
    assert fast(types.SimpleNamespace(items=None), x.copy(), 0) == 1
    with pytest.raises(nf.CaptureError, match="are lost") as found:
        fast(types.SimpleNamespace(items=None), x, 7)
    assert isinstance(found.value.__context__, IndexError) and x[0] == 1


def test_an_error_that_capture_meets_has_its_whole_traceback():
    def helper(x):
        return x.missing

    def function(x):
        x += 1
        return helper(x)

    x = np.zeros(3)
    with pytest.raises(AttributeError, match="missing") as found:
        nf.jit(function, backend=BACKENDS[-1], strict=True)(x)
    assert [entry.name for entry in found.traceback][-2:] == ["function", "helper"]
    assert list(x) == [1, 1, 1]


@pytest.mark.parametrize("prints", [False, True])
@pytest.mark.parametrize(("at", "kind"), [(9, IndexError), (0, FloatingPointError)])
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_search_for_nans_loses_nothing(prints, at, kind):
    def function(trainer, at):
        trainer.steps += 1
        trainer.moment += 1
        if prints:
            print(end="")
        return np.sqrt(-trainer.moment[at])

    trainer = Trainer()
    with pytest.raises(kind):
        nf.jit(function, debug_nans=True)(trainer, at)
    assert (trainer.steps, list(trainer.moment)) == (1, [1, 1])


def many_layers(layers, x, places):
    for at in places:
        for layer in layers:
            layer.old, layer.w = layer.w, layer.w + x[at + layer.steps]
            layer.steps, layer.rate, layer.is_on = layer.steps + 1, 0.5, x[at] > 0
            layer.moment += 1


def layers_of(count):
    fields = {"steps": 0, "rate": 1.0, "is_on": np.False_}
    return [
        types.SimpleNamespace(w=np.full(20, n / 2), old=np.ones(20), moment=np.ones(20), **fields)
        for n in range(count)
    ]


@pytest.mark.parametrize("behind", [0, 3, 6])
def test_a_large_state_that_many_exits_share_keeps_its_progress(behind):
    layers = layers_of(7)
    layers[behind].steps = 5
    fast = nf.jit(many_layers, strict=True)
    for places in ([9, 0, 0], [0, 8, 0], [1, 0, 7], [0, 1, 2]):
        agree(fast, many_layers, layers, np.arange(12.0), np.array(places))


def test_the_code_for_exits_grows_with_the_state_and_not_with_its_square():
    def update(weights, at):
        for n, w in enumerate(weights):
            w += w[at[n]]

    def size(count):
        args = [np.ones(4) for _ in range(count)], np.ones(count, int)
        return nf.jit(update, strict=True).lower(*args).as_text("llvm").count(" store ")

    assert 0 < size(80) < 2.5 * size(40)


def test_objects_that_share_a_new_array_still_do_at_each_later_exit():
    def function(a, b, c, x, at):
        a.whole = x * 2
        b.whole, b.tail, c.nested = a.whole, a.whole[2:], [a.whole[:3]]
        x[at[0]] = 1
        a.whole[2] = -1  # No object is touched.
        x[at[1]] = 1
        a.count = at[0]
        x[at[2]] = 1

    for backend in BACKENDS:
        fast = nf.jit(function, backend=backend, strict=True)
        for at in 9 * np.eye(3, dtype=int):
            a, b, c = (types.SimpleNamespace() for _ in "abc")
            agree(fast, function, a, b, c, np.arange(4.0), at)
            with pytest.raises(IndexError):
                fast(a, b, c, np.arange(4.0), at)
            b.tail[0] = 7
            assert a.whole is b.whole and a.whole[2] == c.nested[0][2] == 7


@pytest.mark.parametrize("at", [0, 9])
def test_an_attribute_that_is_deleted_and_set_again_comes_last(at):
    def function(state, x, at):
        del state.first
        state.third, state.first = 3, 4
        return x[at]

    check(function, types.SimpleNamespace(first=1, second=2), np.zeros(3), at)


def test_many_growing_lists_keep_their_progress_and_few_attempts_take_snapshots(monkeypatch):
    def function(logs, x, at):
        for n, log in enumerate(logs):
            log.append(x[at[n]])

    recorded, record = set(), Snapshots._record
    monkeypatch.setattr(Snapshots, "_record", lambda *args: recorded.add(args[0]) or record(*args))
    fast, logs = nf.jit(function, strict=True), [[] for _ in range(60)]
    agree(fast, function, logs, np.arange(4.0), np.where(np.arange(60) == 50, 9, 1))
    assert 0 < len(recorded) <= 2
