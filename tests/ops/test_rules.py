"""Each primitive's rules, against finite differences and a Python loop."""

import functools
import importlib
import pkgutil

import numpy as np
import pytest
from transforms.kit import (
    check_batches,
    check_derivatives,
    gradient,
    graph_of,
    normal,
    opaque,
    run,
    scalarised,
    total,
)

import numfuse.ops
from numfuse.ir import dims
from numfuse.ir.graph import Primitive
from numfuse.ops import build
from numfuse.ops.build import apply
from numfuse.ops.elementwise import FUNCTIONS, Bitcast
from numfuse.ops.elementwise.markers import Scale
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import Accumulate, ArgReduce, ArgSort, MatMul, Sort
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE
from numfuse.ops.views import Window

i, j, k = map(dims.axis, range(3))
X, Y = np.array([0.31, 0.77, -0.58]), np.array([0.64, -0.29, -0.83])
Z, W = X + 1j * Y[::-1], Y - 0.7j * X
POSITIVE = ("sqrt", "log", "log2", "log10", "power")


def every_primitive():
    for found in pkgutil.walk_packages(numfuse.ops.__path__, "numfuse.ops."):
        for item in vars(importlib.import_module(found.name)).values():
            defined_here = isinstance(item, type) and item.__module__ == found.name
            if defined_here and issubclass(item, Primitive):
                yield item


# For each table, the primitives that have no rule in it, by the reason.
UNTRANSFORMED = {
    "it has no operands": "Constant Undefined Iota AxisIndex",
    "the transforms evaluate dimensions": "DimValue",
    "the transforms rebuild its regions": "If Loop Checkpoint",
    "it brings its own rules": "CustomJvp CustomVjp",
    "no transformed region has one": "Snapshot Safepoint Exchange",
    "only Python knows what it does": "Draw",
}
WITHOUT_JVP = UNTRANSFORMED | {
    "it has no results": "Check",
    "its lowering is differentiated at its solution": "BandedSolve Schur",
    "passes make it, after the transforms": "Extremes OrderStatistic",
    "it gives integers": "Nonzero ArgReduce ArgSort PackBits",
    "its result is constant by definition": "Bitcast StopGradient",
}
WITHOUT_TRANSPOSE = WITHOUT_JVP | {
    "tangents go around it": "Barrier WithSlopes",
    "it is not linear": "Sort Partition LU Cholesky QR Eigh PartialEigh Eig SVD LeastSquares",
    "no special function is linear": "SpecialFunction",
}
WITHOUT_BATCH = UNTRANSFORMED | {
    "its count belongs to one element": "Nonzero",
    "passes make it, after the transforms": "OrderStatistic",
}


@pytest.mark.parametrize(
    ("table", "reasons"),
    [(JVP, WITHOUT_JVP), (TRANSPOSE, WITHOUT_TRANSPOSE), (BATCH, WITHOUT_BATCH)],
    ids=["jvp", "transpose", "batch"],
)
def test_every_primitive_has_a_rule_or_says_why_not(table, reasons):
    kinds = list(every_primitive())
    assert MatMul in kinds
    bases = {base for kind in kinds for base in kind.__bases__}
    lacking = {kind.__name__ for kind in set(kinds) - bases if not table.find(object.__new__(kind))}
    assert lacking == set(" ".join(reasons.values()).split())


def inexact_uses():
    """Each function with each of the real and complex operands for which it is inexact."""
    for name, record in FUNCTIONS.items():
        function = record.reference
        if record.formulas.keys() == {"u"}:
            continue
        count = getattr(function, "nin", 2 if name in ("power", "complex") else 1)
        real = (np.abs(X) if name in POSITIVE else X + 2 * (name == "arccosh"), Y)
        for operands in (real, (Z, W)):
            if name == "ldexp":
                operands = (operands[0], np.array([2, 0, -3]))
            if operands[0] is Z and "c" not in record.formulas:
                continue
            try:
                result = function(*operands[:count])
            except TypeError:
                continue
            if result.dtype.kind in "fc":
                yield pytest.param(name, operands[:count], id=f"{name}-{operands[0].dtype}")


@pytest.mark.parametrize(("name", "operands"), list(inexact_uses()))
def test_elementwise_derivatives(name, operands):
    check_derivatives(functools.partial(apply, name), *operands)


@pytest.mark.parametrize("name", ["subtract", "divide", "power", "maximum", "complex", "arctan2"])
def test_one_constant_operand(name):
    check_derivatives(lambda x: [apply(name, x, 0.5), apply(name, 0.5, x)], np.abs(X), order=1)


def viewing(shape, index):
    return lambda x: build.view(x, Window.of(shape, index))


def scattering(combine):
    return lambda base, update, at: Scatter(combine)(base, update, at)


def masked(x):
    mask = apply("greater", x, 0)
    at = Nonzero(total(build.cast(mask, np.dtype(np.int64))).dim)(mask)
    return Scatter()(x, apply("sin", Gather()(x, at)), at)


def thirds(x):
    first, second, third = (viewing((2, 2, 2), (j, 4 * at + 2 * i + k))(x) for at in (2, 0, 1))
    return build.multiply(first, build.multiply(second, third))


AT, MATRIX = np.array([1, 3, 1, 0, 1]), normal(4, 3)
CASES = {
    "square": (lambda x: build.multiply(x, x), X),
    "fixed powers": (lambda x: [apply("power", x, n) for n in (0, 1, 2, 3)], X),
    "scale": (lambda x, y: [Scale("multiply")(x, y), Scale("divide")(x, y)], X, Y),
    "select": (lambda x, y: build.select(apply("less", x, y), x, y), X, Y),
    "casts": (lambda x, z: [build.cast(x, z.dtype), build.cast(z, x.dtype)], X, Z),
    "transpose": (lambda x: build.transpose(x, [2, 0, 1]), normal(2, 3, 4)),
    "broadcast": (lambda x: build.broadcast(x, (2, 3, 4)), normal(3, 1)),
    "scalar broadcast": (lambda x: build.broadcast(x, (2, 1)), 0.3),
    "flip": (viewing((4, 3), (3 - i, j)), MATRIX),
    "strided": (viewing((2, 2), (3 - 2 * i, j + 1)), MATRIX),
    "element": (viewing((), (2, 1)), MATRIX),
    "empty": (viewing((0, 3), (i + 9, j)), MATRIX),
    "diagonal": (viewing((3,), (i + 1, i)), MATRIX),
    "sliding": (viewing((3, 2, 3), (i + j, k)), MATRIX),
    "repeated slice": (viewing((5, 2), (j + 1, 2)), MATRIX),
    "split axis": (viewing((2, 3, 2), (i + 2 * k, j)), MATRIX),
    "thirds": (thirds, normal(2, 12)),
    "overlapping": (lambda x: [build.slice_axis(x, 0, at, 2) for at in (0, 1, 2)], MATRIX),
    "interleaved": (lambda x: [build.slice_axis(x, 0, at, 2, 2) for at in (0, 1)], MATRIX),
    "run-time slice": (lambda x: total(build.slice_axis(x, 0, opaque(1), opaque(2))), MATRIX),
    "update": (lambda x, y: build.update(x, Window.of((3,), (2, i)), y), MATRIX, X),
    "update add": (
        lambda x, y: build.update(x, Window.of((2, 2), (i + j, 1)), y, "add"),
        *(MATRIX, normal(2, 2)),
    ),
    "reshape": (lambda x: build.reshape(x, (2, 6)), MATRIX),
    "concatenate": (lambda x, y: build.concatenate([x, y, x], 1), MATRIX, normal(4, 2)),
    "gather": (lambda x, at: Gather()(x, at), MATRIX, AT),
    "gather pairs": (lambda x, at: Gather()(x, at, apply("minimum", at, 2)), MATRIX, AT),
    "mask": (masked, X),
    "sort": (lambda x: Sort()(x), MATRIX),
    "matmul": (lambda x, y: MatMul()(x, y), normal(2, 4, 3), normal(2, 3, 2)),
    "complex matmul": (lambda x, y: MatMul()(x, y), Z[None], W[:, None]),
    "matmul by one right": (
        lambda x, y: MatMul()(x, build.broadcast(y, (2, 3, 4, 3))),
        *(normal(2, 3, 2, 4), normal(3, 4, 3)),
    ),
    "matmul by one left": (
        lambda x, y: MatMul()(build.broadcast(x, (2, 4, 3)), y),
        *(MATRIX, normal(2, 3, 2)),
    ),
    "product with zeros": (
        lambda x: build.reduce("multiply", x, [1]),
        np.array([[2.0, 0, -3], [0, 1.5, 0], [0, 0, 0]]),
    ),
    "running product with zeros": (
        lambda x: Accumulate("multiply", 0)(x),
        np.array([2.0, 0, 3, 0]),
    ),
}
for combine in ("add", "multiply", "maximum", "minimum", "fmax", "fmin"):
    reduction = functools.partial(build.reduce, combine, axes=[0, 2])
    CASES[f"reduce {combine}"] = (reduction, normal(2, 3, 2))
for combine in ("add", "multiply", "maximum", "subtract", "logaddexp"):
    CASES[f"accumulate {combine}"] = (Accumulate(combine, 1), MATRIX)
for combine in ("set", "add", "subtract", "multiply", "divide", "maximum", "fmin", "hypot"):
    CASES[f"scatter {combine}"] = (scattering(combine), MATRIX, normal(5, 3) + 0.1, AT)


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    function, *arrays = CASES[name]
    check_derivatives(lambda *values: apply("sin", scalarised(function)(*values)), *arrays)


@pytest.mark.parametrize("name", CASES)
def test_batching(name):
    check_batches(*CASES[name])


def test_batching_of_operations_without_derivatives():
    def function(x):
        return [ArgReduce("maximum", 0)(x), ArgSort()(x), Bitcast(np.dtype("i8"))(x)]

    check_batches(function, MATRIX)


def test_gradients_keep_narrow_dtypes():
    def function(x):
        return total(apply("tanh", build.cast(apply("maximum", x, 0), np.dtype("f8"))))

    (found,) = run(gradient(function), X.astype("f4"))
    np.testing.assert_allclose(found, (X > 0) / np.cosh(X) ** 2, rtol=1e-6)
    assert found.dtype == np.float32


def test_ties_share_equally():
    (found,) = run(gradient(lambda x: build.reduce("maximum", x)), np.array([2.0, 1, 2, 2]))
    np.testing.assert_allclose(found, [1 / 3, 0, 1 / 3, 1 / 3])
    found = run(gradient(lambda x, y: apply("minimum", x, y)), 1.0, 1.0)
    assert found == [0.5, 0.5]


def test_a_complex_gradient_is_not_conjugated():
    (found,) = run(gradient(lambda z: apply("absolute", z)), 3 + 4j)
    np.testing.assert_allclose(found, 0.6 - 0.8j)


def hidden_log(p):
    return build.select(apply("greater", p, 0), build.multiply(p, apply("log", p)), p)


def squared_norm(x):
    return apply("power", apply("sqrt", total(build.multiply(x, x))), 2)


def test_a_discarded_branch_leaves_no_nan():
    check_derivatives(hidden_log, np.array([0.2, -0.4, 1.5]), order=3)
    check_derivatives(lambda x: apply("sqrt", apply("maximum", x, 0)), np.array([0.2, -0.4]))


def test_singular_slopes_under_a_zero():
    check_derivatives(squared_norm, np.zeros(3), order=1)
    powers = np.arange(4.0)
    check_derivatives(lambda x: apply("power", x, build.constant(powers)), np.zeros(4))


def test_second_derivatives_survive_a_zero_cotangent():
    check_derivatives(lambda x: apply("power", apply("expm1", x), 2), np.zeros(2))


def test_a_constant_gradient_does_not_use_its_argument():
    graph = graph_of(gradient(lambda x: total(build.multiply(x, 3))), X)
    assert not any(graph.parameters[0] in node.uses for node in graph.nodes)
