"""Typical programs, written with graph operations."""

from backends.cpu.graphs import loop

from numfuse.ir import dims
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.build import add, apply, broadcast, divide, multiply, reduce, subtract
from numfuse.ops.reductions import ArgReduce, MatMul
from numfuse.ops.views import Window


def window(*entries):
    """Each entry is a position, or a `(start, length)` slice."""
    shape, index = [], []
    for entry in entries:
        if isinstance(entry, tuple):
            index.append(entry[0] + dims.axis(len(shape)))
            shape.append(entry[1])
        else:
            index.append(entry)
    return Window.of(shape, index)


def get(array, *entries):
    return build.view(array, window(*entries))


def put(array, value, *entries):
    return build.update(array, window(*entries), value)


def along_rows(value, like):
    return broadcast(value, like.shape, range(like.ndim - 1))


def dot(x, y):
    (length,) = x.shape
    return get(MatMul()(build.reshape(x, (1, length)), build.reshape(y, (length, 1))), 0, 0)


def matrix_vector(a, x):
    return build.reshape(MatMul()(a, build.reshape(x, (*x.shape, 1))), a.shape[:1])


def softmax(x):
    last = [x.ndim - 1]
    e = apply("exp", subtract(x, along_rows(reduce("maximum", x, last), x)))
    return divide(e, along_rows(reduce("add", e, last), x))


def layer_norm(x, gain, bias):
    def mean(value):
        return divide(reduce("add", value, [x.ndim - 1]), x.shape[-1])

    centred = subtract(x, along_rows(mean(x), x))
    deviation = apply("sqrt", add(mean(multiply(centred, centred)), 1e-5))
    scaled = divide(multiply(broadcast(gain, x.shape), centred), along_rows(deviation, x))
    return add(scaled, broadcast(bias, x.shape))


def dense(x, weights, bias):
    y = MatMul()(x, weights)
    return apply("maximum", add(y, broadcast(bias, y.shape)), 0)


def attention(q, k, v):
    return MatMul()(softmax(divide(MatMul()(q, build.transpose(k, (0, 2, 1))), 8)), v)


def forces(position, mass):
    count, space = position.shape
    shape = (count, count, space)
    d = subtract(broadcast(position, shape, [1, 2]), broadcast(position, shape, [0, 2]))
    r2 = add(reduce("add", multiply(d, d), [2]), 0.01)
    weight = divide(broadcast(mass, r2.shape), multiply(r2, apply("sqrt", r2)))
    return reduce("add", multiply(d, along_rows(weight, d)), [1])


def nearest(points, centres):
    shape = (points.shape[0], *centres.shape)
    d = subtract(broadcast(points, shape, [0, 2]), broadcast(centres, shape))
    distance = reduce("add", multiply(d, d), [2])
    return reduce("minimum", distance, [1]), ArgReduce("minimum", 1)(distance)


def heat(u, steps):
    def step(_, u):
        def at(i, j):
            return get(u, (i, u.shape[0] - 2), (j, u.shape[1] - 2))

        around = add(add(add(at(2, 1), at(0, 1)), at(1, 2)), at(1, 0))
        new = add(at(1, 1), multiply(0.2, subtract(around, multiply(4, at(1, 1)))))
        return [put(u, new, (1, u.shape[0] - 2), (1, u.shape[1] - 2))]

    return loop(steps.dim, step, u)


def oscillators(x, v, steps):
    def step(_, x, v):
        mean = divide(reduce("add", x), x.shape[0])
        v = subtract(v, multiply(0.001, add(apply("sin", x), multiply(0.1, subtract(x, mean)))))
        return [add(x, multiply(0.001, v)), v]

    return loop(steps.dim, step, x, v)


def conjugate_gradient(a, b, steps):
    def step(_, x, r, p, rr):
        ap = matrix_vector(a, p)
        alpha = divide(rr, dot(p, ap))
        x, r = add(x, multiply(alpha, p)), subtract(r, multiply(alpha, ap))
        following = dot(r, r)
        return [x, r, add(r, multiply(divide(following, rr), p)), following]

    return loop(steps.dim, step, build.zeros(b.type), b, b, dot(b, b))[0]


def cholesky(a):
    def column(j, low):
        def row(k, low):
            i = j + 1 + k
            rest = subtract(get(a, i, j), dot(get(low, i, (0, j)), get(low, j, (0, j))))
            return [put(low, divide(rest, get(low, j, j)), i, j)]

        start = get(low, j, (0, j))
        low = put(low, apply("sqrt", subtract(get(a, j, j), dot(start, start))), j, j)
        return loop(a.shape[0] - j - 1, row, low)

    return loop(a.shape[0], column, build.zeros(a.type))


def edit_distance(a, b):
    rows, columns = a.shape[0] + 1, b.shape[0] + 1

    def row(i, d):
        def cell(j, d):
            def differing():
                nearest = apply("minimum", get(d, i, j + 1), get(d, i + 1, j))
                return [put(d, add(apply("minimum", nearest, get(d, i, j)), 1), i + 1, j + 1)]

            is_same = apply("equal", get(a, i), get(b, j))
            return build.branch(is_same, lambda: [put(d, get(d, i, j), i + 1, j + 1)], differing)

        return loop(columns - 1, cell, d)

    d = build.full((rows, columns), 0, INDEX)
    d = put(d, build.iota((rows,), 0), (0, rows), 0)
    d = put(d, build.iota((columns,), 0), 0, (0, columns))
    return get(loop(rows - 1, row, d)[0], rows - 1, columns - 1)
