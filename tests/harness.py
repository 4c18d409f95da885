"""Compares a compiled function with plain NumPy."""

import copy
import os
import warnings

import numpy as np
import pytest

import numfuse as nf

# NUMFUSE_TEST_BACKEND puts another back end through these tests: see conftest.py.
IS_CONFORMANCE = bool(os.environ.get("NUMFUSE_TEST_BACKEND"))
BACKENDS = ("reference",) if IS_CONFORMANCE else ("reference", "cpu")
TOLERANCES = {2: 2e-3, 4: 1e-5, 8: 1e-12}  # By the size of a real component.


def assert_same(got, want, where="result", exact=False, is_whole_program=False):
    """Equal types, shapes, dtypes and structure, and values equal up to rounding.

    In a whole program rounding builds up.
    """
    assert type(got) is type(want), f"{where}: {type(got)}, not {type(want)}"
    if isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        if exact or want.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, want, err_msg=where)
        else:
            tolerance = max(TOLERANCES[want.real.dtype.itemsize], 1e-9 * is_whole_program)
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=where)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for position, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, f"{where}[{position}]", exact, is_whole_program)
    elif isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]", exact, is_whole_program)
    elif isinstance(want, np.random.Generator):
        assert_same(got.bit_generator.state, want.bit_generator.state, where)
    elif hasattr(want, "__dict__") and not callable(want):
        assert_same(vars(got), vars(want), f"vars({where})", exact, is_whole_program)
    elif not callable(want):
        assert got == want, where


def duplicate(arguments):
    """A deep copy that keeps each array's strides and its sharing with the others."""
    memo, owners = {}, {}

    def visit(item):
        if isinstance(item, np.ndarray) and isinstance(item.base, np.ndarray) and item.size:
            base = item.base
            if id(base) not in owners:
                owners[id(base)] = memo[id(base)] = base.copy(order="K")
            offset = item.ctypes.data - base.ctypes.data
            memory = owners[id(base)].ravel(order="K")
            memo[id(item)] = np.ndarray(item.shape, item.dtype, memory, offset, item.strides)
        if isinstance(item, np.ndarray) and not item.flags.writeable:
            memo.setdefault(id(item), item.copy(order="K")).flags.writeable = False
        for part in item.values() if isinstance(item, dict) else ():
            visit(part)
        for part in item if isinstance(item, list | tuple) else ():
            visit(part)

    visit(arguments)
    return copy.deepcopy(arguments, memo)


def agree(fast, function, *args, exact=False):
    """Call both on copies of the arguments. Compare results or exception types, and changes."""
    got_args, want_args = duplicate(args), duplicate(args)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            want = function(*want_args)
    except Exception as expected:
        with pytest.raises(type(expected)):
            fast(*got_args)
        assert_same(got_args, want_args, "arguments after the exception", exact)
        return None
    got = fast(*got_args)
    assert_same(got, want, exact=exact)
    assert_same(got_args, want_args, "arguments", exact)
    return got


def whole_graph(function, **options):
    """As `nf.jit`, but one graph, as a transform is: host calls stay, refusals are raised."""
    fast = nf.jit(function, **options)
    fast._has_plain_form = False
    return fast


def check(function, *args, backends=BACKENDS, exact=False, strict=True, **options):
    """Compile for each back end and compare with NumPy. Returns the last compiled function."""
    for backend in backends:
        fast = nf.jit(function, backend=backend, strict=strict, **options)
        with warnings.catch_warnings(action="ignore", category=nf.HostCallWarning):
            agree(fast, function, *args, exact=exact)
    return fast
