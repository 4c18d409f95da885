"""Corners of Python where compiled code must agree, or refuse at the user's line."""

import collections
import contextlib
import gc
import io
import types
import warnings

import numpy as np
import pytest
from harness import agree, check, whole_graph

import numfuse as nf

X = np.array([1.0, -2.0, 3.0, 4.0])


class Box:
    __match_args__ = ("missing",)

    def __init__(self, value):
        self.value = value


def positives(x):
    kept = collections.deque()
    for v in x:
        if v > 0:
            kept.append(v)
    return kept


def deque_slice(x):
    return positives(x)[1:]


def deque_slice_deleted(x):
    del positives(x)[1:]


def deque_methods(x):
    kept, cleared = positives(x), positives(x)
    kept.appendleft(x[1])
    kept.reverse()
    kept.remove(x[2])
    cleared.clear()
    return kept, kept.index(x[0]), collections.deque([x[0]]) + kept, cleared


def bad_formats(x):
    caught = 0
    percent = lambda v: "%x" % v  # noqa: E731, UP031
    for make in (lambda v: f"{v:d}", lambda v: format(v, "x"), percent, lambda v: f"{v + x:.2f}"):
        try:
            make(x[0])
        except (TypeError, ValueError):
            caught += 1
    return caught


def print_options(x):
    before = f"{x / 3}"
    with np.printoptions(precision=2):
        inside = f"{x / 3}", str(x / 3), before + "!"
    return inside


def host_call_in_with(x):
    text = io.StringIO()
    with contextlib.redirect_stdout(text):
        print(x[0])
    return text.getvalue()


def host_call_before_finally(x):
    try:
        print(x[0])
    finally:
        x[1] = 0


def pattern_with_missing_attribute(x):
    match Box(x):
        case Box(found):
            return found
    return -x


def consumer_stops(x):
    count = 0
    try:
        for v in (2 * w for w in x):
            if v < 0:
                raise StopIteration
            count += 1
    except StopIteration:
        count += 10
    return count


@pytest.mark.parametrize(
    "function",
    [
        deque_slice,
        deque_slice_deleted,
        deque_methods,
        bad_formats,
        print_options,
        host_call_in_with,
        host_call_before_finally,
        pattern_with_missing_attribute,
        consumer_stops,
    ],
)
def test_agrees(function):
    check(function, X, backends=["reference"], strict=False)


def identity_of_items(x):
    boxes = []
    for v in x:
        if v > 0:
            boxes.append(Box(v))
    first = boxes[0]
    return sum(1 for box in boxes if box is not first)


def array_in_exception(x):
    try:
        if x[0] > 0:
            raise ValueError(x)
    except ValueError as error:
        x[0] = 5
        return float(error.args[0][0])
    return 0.0


def positive(v):
    if v < 0:
        raise StopIteration
    return v


def stop_in_generator(x):
    return sum(positive(v) for v in x)


def stop_in_map(x):
    return list(map(positive, x))


def recorded_warnings(x):
    with warnings.catch_warnings(record=True) as seen:
        return x, seen


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (array_in_exception, "exception holds an array"),
        (stop_in_generator, "StopIteration"),
        (stop_in_map, "StopIteration"),
        (recorded_warnings, "recording warnings"),
    ],
)
def test_refuses(function, message):
    with pytest.raises(nf.CaptureError, match=message) as caught:
        whole_graph(function, backend="reference")(X.copy())
    assert __file__ in str(caught.value)


def test_the_items_of_a_list_keep_their_identity():
    check(identity_of_items, X.copy())


def test_a_history_takes_no_array_that_each_call_changes():
    def step(w, history, keep):
        w -= 1
        if w[0] < 5:
            history.append(keep(w))

    fast, history = whole_graph(step, backend="reference"), []
    fast(X.copy(), history, np.copy)
    np.testing.assert_array_equal(history, [X - 1])
    with pytest.raises(nf.CaptureError, match="changes in place"):
        fast(X.copy(), history, lambda w: w)


@contextlib.contextmanager
def announced():
    try:
        yield
    finally:
        print("done")


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_an_abandoned_attempt_runs_no_cleanup(capsys):
    def collect(x):
        with announced():
            return positives(x)  # Capture starts again, once it has seen this grow.

    nf.jit(collect, backend="reference")(X)
    gc.collect()
    assert capsys.readouterr().out == "done\n"


def test_the_mean_of_a_growing_list_compiles_without_a_warning():
    with warnings.catch_warnings(action="error"):
        found = nf.jit(lambda x: np.mean(positives(x)), backend="reference")(X)
    assert found == np.mean(positives(X))


class Settings:
    """A mapping only as far as `dict` asks for one."""

    def keys(self):
        return ["ab", "cd"]

    def __getitem__(self, key):
        return {"ab": 2, "cd": 3}[key]


class Counts(Settings, collections.abc.Mapping):
    def __iter__(self):
        return iter(self.keys())

    def __len__(self):
        return 2


def test_a_dict_or_a_counter_takes_the_values_of_the_users_mapping():
    def collect(x):
        return dict(Settings(), x=x), dict(Counts()), dict(collections.Counter(Counts()))

    check(collect, X, backends=["reference"])


def test_what_a_modules_hook_reads_is_guarded():
    settings, values = types.ModuleType("settings"), {"scale": 2}

    def look_up(name):
        if name not in values:
            raise AttributeError(name)
        return values[name]

    def scaled(x):
        return x * settings.scale + getattr(settings, "shift", 0)

    settings.__getattr__ = look_up
    fast = nf.jit(scaled, strict=True, backend="reference")
    for change in {}, {"scale": 3}, {"shift": 1}:
        values.update(change)
        agree(fast, scaled, X)
