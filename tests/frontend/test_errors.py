"""Errors and refusals point at the user's line, and show none of numfuse's frames."""

import importlib.util
import inspect
import os
import subprocess
import sys
import traceback

import numpy as np
import pytest
from harness import assert_same, whole_graph

import numfuse as nf

X = np.arange(1.0, 7.0)


def mismatched(x):
    if x[0] > 0:
        return x + x[:4]  # here


def bad_product(x):
    return x.reshape(2, 3) @ x  # here


def bad_constant_index(x):
    return x[6]  # here


def bad_index(x):
    for i in range(6):
        x[i] = x[int(x[i])]  # here


def bad_index_array(x):
    return x[x.astype(int)] * 2  # here


def bad_run_time_shape(x):
    return x[x > 2] + x[x > 3]  # here


def axis_from_data(x):
    axis = x.argmin()
    return x.sum(axis=axis)  # here


def dict_grows_in_a_branch(x):
    kept = {}
    if x[0] > 0:
        kept["x"] = x
    return kept


def too_much_unrolling(x):
    names = {}
    for i in range(10_000_000):
        names[i] = x  # here


def check_before_cleanup(x):
    try:
        return x[x.argmax() + 1]  # here
    finally:
        x[0] = 0


def swallowed_refusal(x):
    try:
        return x.astype(float, casting="same_value")  # here
    except Exception:
        return x


def recursion_in_a_try(x):
    try:
        return x[0] if x[0] > 100 else recursion_in_a_try(x * 2)  # here
    except IndexError:
        return 0.0


def shared_iterator(x):
    items = iter([1, 2])
    if x[0] > 0:
        next(items)  # here
    return next(items)


def unknown_keyword(x):
    return np.add(x, x, signature="dd->d", axes=None)  # here


def test_a_very_long_loop_is_not_left_to_python():
    with pytest.raises(nf.CaptureError, match="4,096 iterations"):
        whole_graph(too_much_unrolling)(X)


def _marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (mismatched, ValueError), (bad_product, ValueError), (bad_constant_index, IndexError),
        (bad_index, IndexError), (bad_index_array, IndexError), (bad_run_time_shape, ValueError),
    ],
)  # fmt: skip
def test_numpys_error_at_the_users_line(function, kind):
    with pytest.raises(kind) as caught:
        nf.jit(function)(X.copy())
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert {frame.filename for frame in frames} == {__file__}
    assert (frames[-1].name, frames[-1].lineno) == (function.__name__, _marked_line(function))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (axis_from_data, "`axis`"),
        (too_much_unrolling, "4,096 iterations, because Python needs a key .* `i`"),
        (check_before_cleanup, "IndexError"), (swallowed_refusal, "same_value"),
        (recursion_in_a_try, "recursive call"), (shared_iterator, "list_iterator"),
        (unknown_keyword, "signature|axes"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_line_the_cause_and_a_way_out(function, words):
    with pytest.raises(nf.CaptureError, match=words) as caught:
        nf.jit(function, strict=True)(X.copy())
    assert f'File "{__file__}", line {_marked_line(function)}' in str(caught.value)
    assert "hint: " in str(caught.value)
    assert {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)} == {
        __file__
    }


@pytest.mark.parametrize(
    "array", [np.array(["a"], "T"), np.array([None]), np.zeros(2, "V2"), np.zeros(2, "i4,O")]
)
def test_an_array_that_cannot_be_compiled_is_named(array):
    with pytest.raises(nf.CaptureError, match="`table`"):
        whole_graph(lambda x, table: x)(X, array)


def test_an_escaped_array_says_so():
    leaked = []

    def f(x):
        raise nf.CaptureError("stop")

    with pytest.raises(nf.CaptureError) as caught:
        whole_graph(f)(X)
    leaked.append(caught.traceback[-1].locals["x"])
    for use in (lambda v: v + 1, np.sum, np.asarray, float, whole_graph(lambda v: v)):
        with pytest.raises(nf.CaptureError, match="escaped"):
            use(leaked[0])


def test_bad_options():
    with pytest.raises(ValueError, match="backend"):
        nf.jit(abs, backend="tpu")
    with pytest.raises(ValueError, match="'n'"):
        nf.jit(lambda x: x, static_argnames="n")
    with pytest.raises(TypeError, match="function"):
        nf.jit(3)


def test_a_function_with_no_source():
    namespace = {"np": np, "scale": 2.0}
    exec(
        "def f(x):\n y = np.zeros(6)\n y[1:] = x[1:] * scale\n return y + np.random.rand()",
        namespace,
    )
    exec("def g(x):\n return x if x[0] > 0 else -x", namespace)
    fast = whole_graph(namespace["f"])
    assert fast(X)[0] != fast(X)[0]
    namespace["scale"] = 3.0
    assert_same(np.diff(fast(X)), np.diff(namespace["f"](X)))
    with pytest.raises(nf.CaptureError, match="no source"):
        whole_graph(namespace["g"])(X)


def test_a_file_edited_since_import_is_not_trusted(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def f(x):\n    return x + 20\n")
    assert_same(nf.jit(module.f)(X), X + 1)


PROGRAM = """\
import numpy as np, numfuse as nf
def f(x):
    while x.sum() < 100:
        x = x * 2
    return x

print(nf.jit(f)(np.ones(2)), nf.jit(lambda v: v if v[0] > 1 else -v)(np.ones(1)))
"""
IN_IPYTHON = f"import IPython; IPython.InteractiveShell().run_cell({PROGRAM!r})"


@pytest.mark.parametrize("code", [PROGRAM, IN_IPYTHON], ids=["command", "ipython"])
def test_source_is_found_outside_files(code, tmp_path):
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.stdout.strip() == "[64. 64.] [-1.]", done.stderr


def test_a_dict_that_grows_in_a_branch_holds_the_array_itself():
    fast = nf.jit(dict_grows_in_a_branch, strict=True)
    x = np.ones(3)
    assert fast(x)["x"] is x
    assert fast(-x) == {}
