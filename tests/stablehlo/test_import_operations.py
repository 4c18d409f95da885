"""Each family of operations, as JAX emits it, against XLA."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.scipy import special
from stablehlo.jax_programs import check, sample

import numfuse as nf

BFLOAT16 = jnp.bfloat16
# The reference interpreter shows that the graph is right, and the CPU that it can be compiled.
pytestmark = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)]
)


def dtypes(*usual, more=()):
    extra = [pytest.param(dtype, marks=pytest.mark.thorough) for dtype in more]
    return pytest.mark.parametrize("dtype", [*usual, *extra])


def pairs(values, dtype):
    return np.array(list(itertools.product(values, values))).astype(dtype).T.copy()


def special_floats(dtype):
    values = [
        -np.inf,
        -3e9,
        -2.5,
        -1.5,
        -0.5,
        -0.0,
        0.0,
        0.5,
        0.4999,
        1,
        300.7,
        5e19,
        np.inf,
        np.nan,
    ]
    with np.errstate(over="ignore"):
        return np.array(values).astype(dtype)


@dtypes("i1", "u8", more=["i2", "i4", "i8", "u1", "u4"])
def test_integers(dtype, backend):
    limits = np.iinfo(dtype)
    values = [np.array(n).astype(dtype) for n in (-3, -1, 0, 1, 2, 7, limits.bits, 100)]
    x, y = pairs([*values, *np.array([limits.min, limits.max], dtype)], dtype)

    def program(x, y):
        binary = [lax.div, lax.rem, lax.shift_left, lax.shift_right_arithmetic, lax.max]
        binary += [lax.shift_right_logical, lax.mul, jnp.floor_divide, jnp.remainder, lax.le]
        unary = [lax.clz, lax.population_count, lax.neg, lax.sign, lax.bitwise_not, jnp.abs]
        return [f(x, y) for f in binary], [f(x) for f in unary], lax.clamp(y[2], x, y)

    check(program, x, y, backend=backend)


def test_booleans(backend):
    def program(x, y):
        logic = [f(x, y) for f in (lax.max, lax.min, lax.lt, lax.ge, lax.bitwise_xor, jnp.outer)]
        return logic, x @ y, lax.cummax(x.astype("i1")), x.any(), jnp.sort(y), jnp.argmax(x)

    check(program, *pairs([0, 1], bool), backend=backend)


@dtypes("f4", BFLOAT16, more=["f2", "f8"])
def test_rounding_and_conversion(dtype, backend):
    def program(x):
        targets = ["?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", BFLOAT16, "c8"]
        narrowed = [lax.reduce_precision(x, *bits) for bits in ((5, 2), (8, 7), (3, 10), (11, 52))]
        return (
            [lax.convert_element_type(x, target) for target in targets],
            [lax.round(x, method) for method in lax.RoundingMethod],
            [lax.sign(x), jnp.signbit(lax.sign(x[:-1])), lax.is_finite(x), lax.logistic(x)],
            [lax.bitcast_convert_type(each[:-1], "u1") for each in narrowed],
            lax.bitcast_convert_type(lax.nextafter(x[1:5], x[2:6]), "u1"),
            lax.bitcast_convert_type(x[:12].reshape(-1, 8 // x.itemsize), "i8"),
        )

    check(program, special_floats(dtype), backend=backend)


@dtypes("f8", "c16", more=["f2", BFLOAT16, "f4", "c8"])
def test_elementary_functions(dtype, backend):
    names = "exp expm1 log log1p sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh sqrt"
    names += " rsqrt logistic sign abs neg square"

    def program(x, y):
        binary = [f(x, y) for f in (lax.pow, lax.div, lax.atan2, lax.max, lax.eq)]
        return [getattr(lax, name)(x) for name in names.split()], binary, x.conj(), x.imag

    check(program, sample(12, dtype), sample(12, dtype, 1), backend=backend)


@dtypes("f8", more=["f4"])
def test_special_functions(dtype, backend):
    def program(x):
        unary = [lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma, lax.bessel_i1e, lax.cbrt]
        return [f(x) for f in unary], special.zeta(x + 2, x), special.polygamma(1, x)

    check(program, np.linspace(0.1, 0.9, 5, dtype=dtype), backend=backend)


def test_slices_and_padding(backend):
    def program(x, starts):
        zero = x.dtype.type(0)
        return (
            [
                lax.dynamic_slice(x, tuple(at), (2, 3), allow_negative_indices=False)
                for at in starts
            ],
            [lax.dynamic_update_slice(x, -x[:2, :2], tuple(at)) for at in starts],
            lax.dynamic_slice(x, tuple(starts[1].astype("u8")), (1, 1)),
            lax.pad(x, x[0, 0], [(1, -2, 1), (-1, 2, 2)]),
            lax.pad(x, zero, [(-6, 3, 0), (0, 0, 0)]),
            lax.pad(x[:0], zero, [(1, 1, 3), (0, -5, 0)]),
            [x[::-2, 1::3], x.T.reshape(2, 10), jnp.concatenate([x, x[:1]]), jnp.tril(x)],
        )

    check(program, sample((4, 5)), np.array([[1, 1], [-9, 7], [3, -1]], "i4"), backend=backend)


def test_gather(backend):
    def program(x, i):
        numbers = lax.GatherDimensionNumbers
        windows = numbers((1, 3), (1,), (2, 1))
        batched = numbers((1,), (2,), (2,), (0,), (0,))
        return (
            [x[i], x[:, i], x[i, :, i], x[1:3, i[0], 1:], x[i[0, 0], 1:3, i[1, 1]], x[i[:0]]],
            x.at[i].get(mode="fill", fill_value=-1),
            jnp.take_along_axis(x[0, :4], i, 1),
            lax.gather(x, i.reshape(2, 2, 2), windows, (3, 1, 2), mode="clip"),
            lax.gather(x, i[:, :1], batched, (1, 4, 1), mode="clip"),
            lax.gather(x, i[:, :1], numbers((1, 2, 3), (), (0,)), x.shape, mode="clip"),
            jax.vmap(lambda row, at: lax.dynamic_slice(row, tuple(at), (2, 2)))(x, i),
        )

    check(program, sample((4, 5, 6)), np.array([[0, 9], [-2, 3], [3, -8], [1, 1]]), backend=backend)


@dtypes("f4", more=["?", "i1", "u4", "f2", BFLOAT16, "c8"])
def test_scatter(dtype, backend):
    def program(x, i, new):
        methods = ["set", "min", "max", *["add", "multiply"] * (x.dtype != bool)]
        windows = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
        corners = jnp.array([[3, 1], [2, 2], [1, -1], [7, 0]])  # Two stick partly out.
        return (
            [getattr(x.at[i], method)(new) for method in methods],
            [getattr(x.at[:, i + 20], method)(new[:, :4].T) for method in methods],
            [x.at[i, i].set(new[:, 0]), x.at[1:3, i].max(new[:, :2].T), x.at[i[1], 2:].set(1)],
            x.at[i].apply(lambda old: old * old),
            lax.scatter_max(x, corners, new[:4, :4].reshape(4, 2, 2), windows),
            jax.vmap(lambda row, at: row.at[at].set(1))(x, i[:4]),
        )

    indexes = np.array([7, 1, -1, 1, 0, -9], "i4")
    check(program, sample((4, 5), dtype), indexes, sample((6, 5), dtype, 1), backend=backend)


@dtypes("f8", "i2", more=["u1", "f2", BFLOAT16, "f4"])
def test_reductions(dtype, backend):
    def program(x):
        def both(a, b):
            return lax.max(a[0], b[0]), a[1] + b[1]

        def largest_size(a, b):
            return jnp.where(abs(a) >= abs(b), abs(a), abs(b))

        zero, three = x.dtype.type(0), x.dtype.type(3)
        running = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin]
        return (
            [x.sum((0, 2)), x.prod(1), x.max(), x.min(2), x[:0].sum(0), x.argmax(1), x.argmin()],
            lax.reduce((x, x), (three, zero), both, (0, 2)),
            [lax.reduce(x, zero, largest_size, axes) for axes in [(0,), (1, 2)]],
            [f(x, axis, reverse) for f in running for axis, reverse in ((0, False), (2, True))],
        )

    check(program, sample((3, 4, 5), dtype), backend=backend)


def test_reductions_of_special_values(backend):
    def program(x):
        scans = [lax.cumlogsumexp(x, 1, reverse) for reverse in (False, True)]
        return x.argmax(1), x.argmin(1), x.max(1), scans

    rows = [[1, np.nan, 3, np.nan], [-np.inf] * 4, [2, 5, 5, 2], [np.inf] * 4]
    check(program, np.array(rows), backend=backend)


@dtypes("f8", more=["f2", "f4"])
def test_windows(dtype, backend):
    def program(x):
        def pooled(x, padding):
            return lax.reduce_window(x, -np.inf, lax.max, (3, 2, 1), (2, 1, 1), padding)

        distinct = jnp.linspace(0, 0.5, x.size, dtype=x.dtype).reshape(x.shape)
        padding = [(2, 1), (0, 3), (0, 0)]
        dilated = [(2, 3, 1), (1, 2, 1), padding, (2, 1, 1), (1, 2, 1)]
        return (
            [pooled(x, "VALID"), pooled(x, "SAME"), pooled(x[:2], "VALID")],
            lax.reduce_window(x, x.dtype.type(0), lax.add, *dilated),
            lax.reduce_window(x, x.dtype.type(1), lax.mul, *dilated),
            jax.grad(lambda x: (pooled(x, "SAME") ** 2).sum())(x),
            jax.jvp(lambda x: pooled(x, "SAME"), [x + distinct], [x[::-1]]),
            jax.grad(
                lambda x: lax.reduce_window(x, np.inf, lax.min, (4, 3, 2), (1,) * 3, "SAME").sum()
            )(x),
        )

    check(program, np.round(sample((5, 6, 2), dtype)), backend=backend)


@dtypes("f8", "i1", more=["u4", "f2", BFLOAT16, "c8"])
def test_products(dtype, backend):
    def program(x, y):
        wide = jnp.promote_types(x.dtype, "i4" if x.dtype.kind in "iu" else "f4")
        numbers = (((3, 1), (0, 2)), ((2,), (1,)))
        return (
            lax.dot_general(x, y, numbers),
            lax.dot_general(x, y, numbers, preferred_element_type=wide),
            [x[0, 0] @ y[:, 0, 0], jnp.vdot(x[0, 0, 0], y[:, 0, 0]), x[..., :0] @ y[:0, 0]],
            lax.dot_general(x[0, 0], y[0], (((), ()), ((0,), (0,)))),
        )

    check(program, sample((2, 3, 4, 2), dtype), sample((2, 4, 3), dtype, 1), backend=backend)


@dtypes("f8", more=["i4", "f4", "c8"])
def test_convolutions(dtype, backend):
    def program(x, w):
        conv, last = lax.conv_general_dilated, ("NHWC", "HWIO", "NHWC")
        return (
            conv(x, w, (2, 1), [(1, 2), (-1, 0)], (1, 2), (2, 1)),
            conv(x, w[:, :2], (1, 1), "SAME", feature_group_count=2),
            conv(x, w[:, :1], (1, 2), "SAME", feature_group_count=4),
            conv(x, w, (1, 1), "VALID", batch_group_count=2),
            conv(x[:, :1], w[:, :1], (1, 1), "VALID", batch_group_count=2),
            conv(
                x, w.transpose(2, 3, 1, 0)[:, :, :3].repeat(2, 2), (1, 1), "SAME", None, None, last
            ),
            conv(x[..., 0], w[..., 0], (3,), "SAME"),
            conv(x[..., 0, 0], w[..., 0, 0], (), "VALID"),
            conv(x[..., :1], w, (1, 1), "VALID"),
        )

    check(program, sample((2, 4, 5, 6), dtype), sample((8, 4, 2, 3), dtype, 1), backend=backend)


@dtypes("f4", more=["i1", "u8", "f2", BFLOAT16, "c8"])
def test_sorting(dtype, backend):
    def program(x, y):
        found = [jnp.sort(x, 0), jnp.argsort(x), jnp.argsort(x, descending=True)]
        found += lax.sort((y, x, jnp.arange(x.size).reshape(x.shape)), num_keys=2)
        return found if x.dtype.kind == "c" else [found, lax.top_k(x, 9)]

    x = sample((3, 14), dtype)
    if x.dtype.kind in "fV":
        x[1] = special_floats(dtype)[::-1]
    fast = check(program, x, sample((3, 14), "?"), backend=backend)
    assert "[3, 14, 14]" not in fast.lower(x, x != 0).as_text("graph")  # No pairs are compared.


def test_approximate_top_k(backend):
    check(
        lambda x: [lax.approx_max_k(x, 3), lax.approx_min_k(x, 2, 0)],
        sample((4, 9), "f4"),
        backend=backend,
    )


def test_control_flow(backend):
    def program(x, n):
        def collatz(state):
            return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

        branches = [jnp.sin, jnp.cos, lambda y: y * x]
        return (
            lax.while_loop(lambda state: state[0] != 1, collatz, (n, 0)),
            lax.while_loop(
                lambda state: state[0] < n, lambda state: (state[0] + 1, state[1] * 2), (3, x)
            ),
            [lax.fori_loop(start, n, lambda i, y: y + i * x[i], x) for start in (2, 50)],
            lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True),
            [lax.switch(n - shift, branches, x) for shift in (5, 6, 7, 9)],
            lax.cond(n > 3, lambda: lax.cond(n > 9, lambda: x, lambda: -x), lambda: x * 0),
        )

    check(program, sample((4, 3)), np.int64(7), backend=backend)


@dtypes("f8", more=["f4"])
def test_fourier_transforms(dtype, backend):
    def program(x):
        spectrum = jnp.fft.rfftn(x)
        return spectrum, jnp.fft.irfftn(spectrum, x.shape), jnp.fft.fft2(x), jnp.fft.ifft(x, axis=0)

    check(program, sample((2, 3, 5), dtype), backend=backend)


@dtypes("f8", more=["c16"])
def test_linear_algebra(dtype, backend):
    def program(a, b):
        positive = a @ a.mT.conj() + jnp.eye(4)
        values, vectors = jnp.linalg.eigh(positive)
        left, sizes, right = jnp.linalg.svd(b, full_matrices=False)
        roots, directions = jnp.linalg.eig(a)
        options = itertools.product([False, True], repeat=3)
        triangular = [
            lax.linalg.triangular_solve(
                a, a.mT, left_side=side, lower=lower, transpose_a=flipped, conjugate_a=lower
            )
            for side, lower, flipped in options
        ]
        return (
            [
                jnp.linalg.solve(a, b),
                jnp.linalg.det(a),
                lax.linalg.lu(b),
                lax.linalg.lu(b.mT),
                triangular,
            ],
            [jnp.linalg.cholesky(positive), jnp.linalg.cholesky(-positive)],
            [jnp.linalg.qr(b), jnp.linalg.qr(b.mT), jnp.linalg.qr(jnp.triu(b), "complete")],
            [values, abs(vectors), sizes, left @ right, jnp.linalg.svdvals(a)],
            [jnp.sort(abs(roots)), a @ directions - directions * roots[:, None]],
            lax.linalg.tridiagonal_solve(
                a[:, 0].at[:, 0].set(0), a[:, 1], a[:, 2].at[:, -1].set(0), b
            ),
        )

    check(program, sample((2, 4, 4), dtype), sample((2, 4, 3), dtype, 1), backend=backend)


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_bit_generators(algorithm, backend):
    def program(key):
        cases = [
            ((3, 5), "u4"),
            ((3, 4, 2), "u4"),
            ((3,), "u8"),
            ((), "u4"),
            ((7,), "u1"),
            ((2, 3), "u2"),
        ]
        return [lax.rng_bit_generator(key, shape, dtype, algorithm) for shape, dtype in cases]

    check(program, np.array([12345678901234, 2**64 - 2], "u8"), backend=backend)


def test_random_numbers(backend):
    def program(seed):
        first, second = jax.random.split(jax.random.key(seed))
        return jax.random.normal(first, (3, 2)), jax.random.permutation(second, 6)

    check(program, np.int64(3), backend=backend)


@pytest.mark.skipif(not hasattr(stablehlo, "FmaOp"), reason="this jaxlib cannot parse it")
def test_a_fused_product_and_sum_rounds_once(backend):
    type = "tensor<100xf64>"
    fused = nf.from_stablehlo(f"""
        func.func @main(%a: {type}, %b: {type}, %c: {type}) -> {type} {{
            %d = stablehlo.fma %a, %b, %c : {type}
            return %d : {type}
        }}""")
    a, b, c = np.random.default_rng(0).normal(size=(3, 100))
    c[::2] = -(a * b)[::2]
    want = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    assert nf.jit(fused, backend=backend)(a, b, c).tolist() == want
