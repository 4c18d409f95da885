"""Shapes, creation, joins and products: values, and whether a result is a view or a copy."""

import numpy as np
import pytest
from harness import check

CUBE = np.arange(24.0).reshape(2, 3, 4)
LAYOUTS = {
    "C": CUBE,
    "F": np.asfortranarray(CUBE),
    "permuted": np.arange(24.0).reshape(4, 2, 3).transpose(1, 2, 0),
    "strided": np.arange(48.0).reshape(2, 3, 8)[..., ::2],
    "sliced": np.arange(40.0).reshape(2, 5, 4)[:, 1:4],
    "empty": CUBE[:, :0],
}
FUNCTIONS = [
    *(lambda x: x.reshape(-1), lambda x: x.reshape(6, 4), lambda x: x.reshape((2, -1))),
    *(lambda x: x.reshape(6, 4, order="F"), lambda x: x.reshape(2, 3, 2, 2)),
    *(lambda x: np.reshape(x, (-1, 5)), lambda x: x.reshape(-1, copy=False), lambda x: x.T),
    *(lambda x: x.ravel(), lambda x: x.ravel("F"), lambda x: x.ravel("K"), lambda x: x.flatten()),
    *(lambda x: x.mT, lambda x: x.transpose(1, -1, 0), lambda x: x.transpose(0, 0, 1)),
    *(lambda x: np.moveaxis(x, [0, 1], [-1, 0]), lambda x: x.swapaxes(0, 3)),
    *(lambda x: np.expand_dims(x, (0, -1)), lambda x: x[:1].squeeze(), lambda x: x.squeeze(0)),
    *(lambda x: np.atleast_3d(x[0, :, 0]), lambda x: np.atleast_2d(x.sum())),
    *(lambda x: np.broadcast_to(x, (2, *x.shape)), lambda x: np.flip(x, (0, 2))),
    *(lambda x: np.asarray(x), lambda x: np.array(x, ndmin=4), lambda x: np.copy(x)),
    *(lambda x: np.ascontiguousarray(x), lambda x: np.asfortranarray(x), lambda x: x.copy()),
    *(lambda x: x.astype(float, copy=False), lambda x: x.astype(np.int8).reshape(-1)),
    *(lambda x: x.astype(int, casting="safe"), lambda x: np.array([x[0], 2 * x[1]], np.float32)),
    *(lambda x: np.zeros_like(x, int), lambda x: np.full_like(x, 2.5, int, shape=(2,))),
    *(lambda x: np.full((2, *x.shape), x), lambda x: np.ones(x.shape, "f4", "F")),
    *(lambda x: np.arange(x.size), lambda x: np.arange(x.sum(), 3, -7.3), lambda x: x.tolist()),
    *(lambda x: np.arange(1, len(x), 0.1, "f4"), lambda x: np.arange(9, x.ndim, -2, np.uint8)),
    *(lambda x: np.concatenate([x, x > 3], 1), lambda x: np.concatenate((x, [1]), None)),
    *(lambda x: np.concatenate([x, x.T]), lambda x: np.concatenate(x), lambda x: np.append(x, 1)),
    *(lambda x: np.stack([x, x], -1), lambda x: np.hstack([x[0], x[1]]), lambda x: np.dstack(x)),
    *(lambda x: np.vstack([x[0, :, 0]] * 2), lambda x: np.column_stack([x[0, :, 0], x[1]])),
    *(lambda x: np.split(x, 2, -1)[1], lambda x: np.split(x, 3, 2), lambda x: np.unstack(x)[1]),
    *(lambda x: np.array_split(x, 3, 2)[1], lambda x: np.hsplit(x, [1, 5])[1]),
    *(lambda x: x @ x.mT, lambda x: x @ x, lambda x: x[0, :, 0] @ x, lambda x: x @ x[0].T),
    *(lambda x: np.dot(x, x.mT), lambda x: x.dot(2), lambda x: np.inner(x, x[0])),
    *(lambda x: np.vdot(x * 1j, x), lambda x: np.outer(x, x[0]), lambda x: (x > 5) @ (x.mT > 9)),
    *(lambda x: np.vecdot(x * 1j, x, axis=1), lambda x: np.matvec(x, x.sum(1))),
    *(lambda x: np.vecmat(x.sum(2), x), lambda x: x.astype("f2") @ x.mT.astype("f2")),
    *(lambda x: np.nonzero(x % 3)[1], lambda x: np.flatnonzero(x > 4), lambda x: np.zeros(-1)),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_value_and_sharing(function, layout):
    def written(x):
        result = function(x)
        if isinstance(result, np.ndarray):
            kept = result.copy()
            result[...] = 7
            return kept
        return result

    check(written, LAYOUTS[layout], backends=["reference"])


def test_reshape_with_a_run_time_size():
    def f(x):
        rows = x[x.sum(axis=(1, 2)) > 70]
        return rows.reshape(-1, 4), rows.reshape(len(rows), 12), rows.T.ravel(), rows.shape

    check(f, CUBE)


def test_writers():
    def f(x, y):
        y.fill(3)
        np.copyto(y, x[0] * 2, where=x[1] % 2 == 0)
        y @= np.ones((4, 4))
        np.dot(y, y.T @ y, out=x[0])
        z = x + 1
        z.shape = (6, -1)
        return z

    check(f, CUBE, np.zeros((3, 4)))
