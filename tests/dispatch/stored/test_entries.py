"""A loaded program does all that a captured one does, and an entry can do no harm."""

import gc
import logging
import sys
import types
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import agree

import numfuse as nf
from numfuse.backends import disk, records, sources
from numfuse.backends.fingerprint import Indescribable
from numfuse.dispatch.breaks import payoff
from numfuse.dispatch.stored import captures

X = np.linspace(-1, 1, 12)


@pytest.fixture(autouse=True)
def restart(monkeypatch, caplog):
    """Call it to act as a new process. It gives the number of captures since its last call."""
    monkeypatch.setattr(sources, "stamp", lambda: sources.IMPORTED)
    monkeypatch.setattr("numfuse.frontend.values.lowerings.EXTENDERS", set())
    monkeypatch.setattr("numfuse.frontend.values.lowerings.revision", 0)
    disk._versions.cache_clear()
    caplog.set_level(logging.DEBUG, "numfuse.dispatch.stored")

    def restart():
        captures._written.clear()
        count = sum(text.endswith(" is captured") for text in caplog.messages)
        caplog.clear()
        return count

    return restart


def test_a_process_captures_afresh_what_it_has_stored_itself(restart):
    for _ in range(2):
        nf.jit(np.cos, backend="reference")(X)
    assert restart() == 2
    nf.jit(np.cos, backend="reference")(X)
    assert restart() == 0


def test_changing_sizes_and_numbers_widen_as_they_did(restart):
    def function(x, n):
        return np.diff(x).sum() + np.ones(n)

    compiles = []
    for _ in range(2):
        fast = nf.jit(function, strict=True, backend="reference")
        for size in range(3, 9):
            agree(fast, function, np.arange(size + 0.5), size)
        compiles.append((fast.cache_info().compiles, restart()))
    assert compiles[1] == (compiles[0][0], 0)


@pytest.mark.filterwarnings("ignore")
def test_a_program_that_did_not_pay_is_loaded_only_for_other_numbers(restart, monkeypatch):
    def function(values, n):
        total = 0.0
        for k in range(n):
            total += values[k % 7] * k
        return total

    values, check = [0.5] * 1100, mock.Mock(wraps=payoff.check)
    monkeypatch.setattr(payoff, "check", check)

    def first_call(n):
        check.reset_mock()
        agree(nf.jit(function, backend="reference"), function, values, n)
        return restart(), any(call.kwargs.get("is_whole") for call in check.mock_calls)

    assert first_call(2)[1]
    assert first_call(2) == (0, False)
    assert first_call(3) == (0, True)


def test_a_loaded_program_has_native_calls_and_reports(restart):
    def function(x, state):
        state["total"] += x[1:].sum()
        return x[::2] * 2

    texts = []
    for _ in range(2):
        fast = nf.jit(function, strict=True)
        for _ in range(5):
            agree(fast, function, X, {"total": 0.0})
        assert fast._guard_programs
        lowered = fast.lower(X, {"total": 0.0})
        texts.append((fast.explain(X, {"total": 0.0}), lowered.as_text("graph"), restart()))
    assert texts[1] == (*texts[0][:2], 0)


def test_whether_compiling_pays_is_decided_for_each_process(restart):
    def function(values, n):
        total = values[0]
        for i in range(n):
            total += values[i % 2000]
        return total

    values = [1.0] * 2000
    for n, compiles in ((1, 0), (100_000, 1)):
        fast = nf.jit(function)
        assert (fast(values, n), fast.cache_info().compiles) == (n + 1, compiles)
        restart()


def test_a_container_that_keeps_growing_is_left_to_python_as_soon(restart):
    def function(seen, x):
        seen[str(len(seen))] = x.sum()
        return sum(seen.values())

    compiles = []
    for _ in range(3):
        fast, seen = nf.jit(function, backend="reference"), {}
        with warnings.catch_warnings(action="ignore"):
            assert [fast(seen, np.ones(2)) for _ in range(6)] == [2, 4, 6, 8, 10, 12]
        compiles.append(fast.cache_info().compiles)
        restart()
    assert len(set(compiles)) == 1


def test_a_capture_that_warns_is_made_again(restart):
    def deprecated(name):
        if name != "old":
            raise AttributeError(name)
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return np.sin

    module = types.ModuleType("numpy.deprecating")
    module.__getattr__ = deprecated
    for _ in range(2):
        with pytest.warns(DeprecationWarning):
            nf.jit(lambda x: module.old(x), backend="reference")(X)
        assert restart() == 1


def test_storing_and_loading_keep_no_argument_alive(restart):
    class Model:
        def __init__(self):
            self.w = np.ones(3)

    for _ in range(2):
        fast, model = nf.jit(lambda model: model.w * 2, backend="reference"), Model()
        fast(model)
        held = weakref.ref(model), weakref.ref(model.w)
        gc.disable()
        del model
        is_freed = [one() is None for one in held]
        gc.enable()
        assert all(is_freed)
        restart()


DAMAGE = {
    "nonsense": lambda data: b"\0" * 7 + b"\3abc",
    "cut short": lambda data: data[:-40],
    "an unknown row": lambda data: data.replace(b'"tuple"', b'"pople"'),
    "another module": lambda data: data.replace(b'"numfuse.ir.graph"', b'"xml.dom.pulldom" '),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_that_cannot_be_read_is_a_miss(restart, monkeypatch, damage):
    """These have the right checksums."""
    store = disk.store
    with monkeypatch.context() as patch:
        patch.setattr(disk, "store", lambda key, data: store(key, DAMAGE[damage](data)))
        nf.jit(np.cos, backend="reference")(X)
    restart()
    for want in (1, 0):
        agree(nf.jit(np.cos, backend="reference"), np.cos, X)
        assert restart() == want and "xml.dom.pulldom" not in sys.modules


def test_a_changed_byte_is_a_miss(restart, cache_folder):
    nf.jit(np.cos, backend="reference")(X)
    (path,) = Path(cache_folder).glob("*/*")
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes().replace(b'"cos"', b'"sin"'))
    restart()
    agree(nf.jit(np.cos, backend="reference"), np.cos, X)
    assert restart() == 1


def test_a_module_that_is_not_loaded_is_not_imported(restart, monkeypatch):
    def function(x):
        if x.ndim:
            import colorsys

            return x * colorsys.ONE_THIRD

    nf.jit(function, backend="reference")(X)
    restart()
    monkeypatch.delitem(sys.modules, "colorsys")
    monkeypatch.setattr(captures.capturing, "capture", lambda *_: 1 / ("colorsys" in sys.modules))
    with pytest.raises(ZeroDivisionError):
        nf.jit(function, backend="reference", strict=True)(X)


@pytest.mark.parametrize(
    "row",
    [("own", "os", "getcwd"), ("own", "numfuse.backends.disk", "os.getcwd"), ("form", dict)],
    ids=["a library", "by way of numfuse", "no record"],
)
def test_rows_can_name_only_what_is_numfuses(row):
    writer = records.Writer(lambda item: ("dict class",) if item is dict else None)
    writer.row(*row)
    with pytest.raises(Indescribable):
        records.Reader({"dict class": lambda: dict}).read(writer.section())


def test_values_come_back_exactly():
    loop = [1]
    loop.append({"loop": loop})
    spread = np.broadcast_to(np.arange(3, dtype=">i4"), (10**6, 3))
    values = (-0.0, 1, True, 2**200, "\ud83d\ude00é", b"\0", 1j, np.float16(1), np.dtype("q"), loop)
    writer = records.Writer(lambda item: None)
    writer.number((*values, spread))
    *got, array = records.Reader({}).read(data := writer.section())
    assert list(map(ascii, got)) == list(map(ascii, values)) and got[-1][1]["loop"] is got[-1]
    assert array.dtype == spread.dtype and (array == spread).all() and len(data) < 1000


def _halvings(n):
    return 0 if n < 2 else 1 + _halvings(n // 2)


def test_a_recursion_is_stored(restart):
    for count in (1, 0):
        assert nf.jit(_halvings, strict=True, backend="reference")(1024) == 10
        assert restart() == count
