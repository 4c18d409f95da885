"""Checks one-line calls of SciPy: their values, their derivatives and their batches."""

import functools
import linecache
import re

import numpy as np
import pytest
from harness import assert_same
from scipy import fft, interpolate, ndimage, signal
from scipy.spatial import distance

import numfuse as nf

_RNG = np.random.default_rng(0)
_SHAPES = {"y": 8, "c": 4, "v": 40, "Y": (8, 3), "A": (6, 7), "B": (4, 7), "K": (3, 2)}
# A line's function has those of these as its parameters that it mentions.
ARGUMENTS = {name: _RNG.normal(size=shape) for name, shape in _SHAPES.items()} | {
    "x": np.array([0.1, 0.7, 1.0, 1.9, 2.6, 3.7, 4.1, 4.9]),
    "inside": np.linspace(1.1, 3.3, 5),
    "around": np.linspace(-1.05, 6, 7),
    "points": _RNG.uniform(0.1, 0.9, (5, 2)),
    "s": np.float64(2.2),
}
GRID = np.linspace(0, 1, 6), np.linspace(0, 1, 7)
GLOBALS = {
    **{module.__name__.rpartition(".")[2]: module for module in (fft, ndimage, signal, distance)},
    **{name: getattr(interpolate, name) for name in interpolate.__all__},
    **{name: getattr(np.polynomial, name) for name in np.polynomial.__all__},
    "np": np,
    "grid": GRID,
    "cubic": interpolate.CubicSpline(ARGUMENTS["x"], ARGUMENTS["Y"]),
    "spline": interpolate.make_interp_spline(ARGUMENTS["x"], ARGUMENTS["y"]),
    "table": interpolate.RegularGridInterpolator(GRID, ARGUMENTS["A"]),
    "sos": signal.butter(4, 0.2, output="sos"),
    "MODES": ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant"),
}


@functools.cache
def function_of(line):
    """The function that returns this expression, and its arguments."""
    names = [name for name in ARGUMENTS if re.search(rf"(?<![\w.'\"]){name}\b(?!=)", line)]
    source, file = f"def call({', '.join(names)}):\n    return {line}\n", f"<{line}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    space = GLOBALS | {"__name__": "calls"}
    exec(compile(source, file, "exec"), space)
    return space["call"], [ARGUMENTS[name] for name in names]


def lines(usual, thorough=""):
    marked = (pytest.param(line, marks=pytest.mark.thorough) for line in _split(thorough))
    return [*_split(usual), *marked]


def _split(text):
    return text.strip().splitlines()


def check_value(line, backend="reference", **options):
    function, args = function_of(line)
    fast = nf.jit(function, strict=True, backend=backend, **options)
    try:
        expected = function(*args)
    except (ValueError, RuntimeError) as error:
        with pytest.raises(type(error), match=re.escape(str(error)[:25])):
            fast(*args)
    else:
        assert_same(fast(*args), expected, is_whole_program=True)


def check_transforms(line, backend="reference"):
    """The gradient and the tangent along one direction, and a batch of two calls."""
    function, args = function_of(line)
    rng = np.random.default_rng(1)
    weights = rng.normal(size=np.shape(function(*args)))
    steps = [rng.normal(size=np.shape(item))[()] for item in args]

    def loss(*args):
        return np.sum(np.nan_to_num(function(*args).real) * weights)

    def transformed(args, steps, both):
        gradients = nf.grad(loss, tuple(range(len(args))))(*args)
        slope = sum(np.sum(one * step) for one, step in zip(gradients, steps, strict=True))
        return slope, nf.jvp(loss, args, steps)[1], nf.vmap(loss)(*both)

    moved = [[a + h * step for a, step in zip(args, steps, strict=True)] for h in (1e-6, -1e-6)]
    both = [np.stack(pair) for pair in zip(*moved, strict=True)]
    *slopes, batch = nf.jit(transformed, strict=True, backend=backend)(args, steps, both)
    ahead, behind = (loss(*each) for each in moved)
    assert list(batch) == pytest.approx([ahead, behind], rel=1e-10)
    assert slopes == pytest.approx([(ahead - behind) / 2e-6] * 2, rel=1e-5)
