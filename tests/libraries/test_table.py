"""Every row of the table, against NumPy: in each variant of its inputs, and for its gradient."""

import contextlib

import numpy as np
import optree
import pytest
from harness import assert_same, duplicate
from numpy_table import DTYPES, NUMBERS, VARIANTS, make_input, read_rows

import numfuse as nf
import numfuse.api.public
from numfuse.frontend.values import lowerings

ROWS = list(read_rows())
STEP = 1e-6

pytestmark = pytest.mark.filterwarnings("ignore")


def aliasing(result, arguments):
    """For each array in the result, which arguments it is a view of."""
    arrays = [x for x in optree.tree_leaves(result) if isinstance(x, np.ndarray) and x.size]
    return [[np.shares_memory(array, argument) for argument in arguments] for array in arrays]


def compare(row, arguments, **options):
    fast = nf.jit(row.function, strict=True, **options)
    got_arguments, want_arguments = duplicate(arguments), duplicate(arguments)
    try:
        want = row.function(*want_arguments)
    except Exception as expected:
        public = next(cls for cls in type(expected).__mro__ if cls.__module__ == "builtins")
        with pytest.raises(public):
            fast(*got_arguments)
        return
    got = fast(*got_arguments)
    assert_same(got, want)
    assert_same(got_arguments, want_arguments, "arguments")
    assert aliasing(got, got_arguments) == aliasing(want, want_arguments), "views and copies"


def inexact_leaves(item):
    if isinstance(item, tuple | list):
        return [leaf for part in item for leaf in inexact_leaves(part)]
    is_number = isinstance(item, np.ndarray | np.generic | float)
    return [np.asarray(item)] if is_number and np.asarray(item).dtype.kind in "fc" else []


def check_gradient(row):
    """Along a random direction, of a weighted sum of the results and the changed arguments."""
    function, given = row.function, {name: make_input(name) for name in row.names}
    point = {name: given[name] for name in given if name in NUMBERS}

    def loss(point):
        arguments = [(given | point)[name].copy() for name in given]
        total = np.float64(0)
        for leaf in inexact_leaves((function(*arguments), arguments)):
            weights = np.cos(np.arange(leaf.size) + 0.5).reshape(leaf.shape)
            total = total + np.sum(np.where(np.isfinite(leaf), leaf.real + leaf.imag, 0) * weights)
        return total

    random = np.random.default_rng(0)
    direction = {name: random.normal(size=np.shape(point[name])) for name in point}
    try:
        ahead, behind = (
            loss({name: point[name] + step * direction[name] for name in point})
            for step in (STEP, -STEP)
        )
    except (TypeError, ValueError, IndexError, AttributeError):
        return  # The row is an error for floats, which `compare` has checked.
    gradient = nf.jit(nf.grad(loss), backend="reference", strict=True)(point)
    slope = sum(np.sum(gradient[name] * direction[name]) for name in point)
    assert slope == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5, abs=1e-6)


def checks(row):
    """The name of each check that applies to the row, and a function that runs it."""
    plain = [make_input(name) for name in row.names]
    yield "cpu", lambda: compare(row, plain, backend="cpu")
    for name, make in VARIANTS.items():
        arguments = list(map(make, row.names))
        options = {"dynamic_axes": row.dynamic_axes} if name == "dynamic" else {}
        yield name, lambda a=arguments, o=options: compare(row, a, backend="reference", **o)
    if set(row.names) & set(NUMBERS):
        yield "gradient", lambda: check_gradient(row)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.text)
def test_agrees_with_numpy(row):
    failures = []
    for name, run in checks(row):
        try:
            if name not in row.exceptions:
                run()
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"in the check {name!r}")
            failures.append(error)
    if failures:
        raise BaseExceptionGroup(row.text, failures)


def succeeds(row):
    for name in DTYPES:
        with contextlib.suppress(Exception):
            row.function(*map(VARIANTS[name], row.names))
            return True
    return False


def test_every_lowering_has_a_row():
    """A row that is always an error in NumPy does not count."""
    used = {item for row in ROWS if succeeds(row) for item in row.mentions()}
    names = {item for item in used if isinstance(item, str)}
    objects = used | {getattr(type(item), "__getitem__", None) for item in used}  # As `np.r_`.
    functions = [
        function
        for function, lowering in lowerings.FUNCTIONS.items()
        if lowering.name.startswith("numpy.")
        # The last two are parts of the polynomial classes, whose own tests reach them.
        if not lowering.name.endswith(("__call__", "ABCPolyBase.convert", "getdomain"))
    ]
    members = [
        name for name in (*lowerings.METHODS, *lowerings.ATTRIBUTES) if name in dir(np.ndarray)
    ]
    assert [lowerings.name_of(item) for item in functions if item not in objects] == []
    assert {name for name in members if name not in names} == {"resize", "setflags"}  # Refusals.
    assert len(functions) + len(members) >= 350
