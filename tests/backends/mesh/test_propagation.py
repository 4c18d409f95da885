"""`jit` with a mesh gives NumPy's results, and the common patterns send no more than they must."""

import copy
import pickle

import numpy as np
import pytest
from backends.mesh.kit import FOUR, MESHES, SQUARE, TWO, check, collectives, gathered, kinds, normal
from harness import assert_same

import numfuse as nf
from numfuse import P


def mlp(x, up, bias, down):
    return x + np.maximum(x @ up + bias, 0) @ down


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_tensor_parallel_block_has_one_all_reduce(mesh):
    rows = P("y") if mesh is SQUARE else P()
    args = normal(4, 64, 32), normal(32, 70), normal(70), normal(70, 32)
    fast = check(mlp, *args, mesh=mesh, in_shardings=(rows, P(None, "x"), P("x"), P("x")))
    (only,) = collectives(fast, *args)
    assert only.title == "all-reduce over 'x'"
    assert "all-reduce over 'x'" in fast.explain(*args)
    assert [line.line for line in only.lines] == [mlp.__code__.co_firstlineno + 1]


def cross_entropy(weights, images, labels):
    logits = np.tanh(images.reshape(len(images), -1) @ weights[0]) @ weights[1]
    logits = logits - logits.max(1, keepdims=True)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])


def test_data_parallel_training_sends_only_gradients():
    weights, labels = [normal(6, 5), normal(5, 3)], np.arange(1001) % 3
    args, step = (weights, normal(1001, 2, 3), labels), nf.value_and_grad(cross_entropy)
    fast = nf.jit(step, mesh=TWO, in_shardings=(P(), P("x"), P("x")))
    assert_same(fast(*args), nf.jit(step, backend="reference")(*args))
    assert set(kinds(fast, *args)) == {"all-reduce"}
    scalars = 3 * 8  # The loss, and the range of the labels.
    assert fast.lower(*args).cost_analysis().collective_bytes == 8 * (30 + 15) + scalars
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        fast(weights, args[1], np.where(np.arange(1001) == 1000, 3, labels))


@pytest.mark.parametrize("count", [range, np.arange])
def test_picking_from_each_row_sends_nothing_but_checks(count):
    def f(z, labels):
        z[count(len(z)), labels] -= 1
        return z[count(len(z)), labels]

    args = normal(101, 3), np.arange(101) % 3
    assert set(kinds(check(f, *args, mesh=FOUR, in_shardings=P("x")), *args)) == {"all-reduce"}


def test_partial_sums_are_added_before_they_are_sent():
    def f(x, a, b):
        return (x @ a) @ a.T - (x @ b) @ b.T

    args, specs = (normal(5, 9), normal(9, 40), normal(9, 44)), (P(), P(None, "x"), P(None, "x"))
    assert kinds(check(f, *args, mesh=FOUR, in_shardings=specs), *args) == {"all-reduce": 1}


def test_sharded_weights_get_their_gradients_by_a_reduce_scatter():
    def step(w, x):
        w -= 0.1 * x.T @ np.tanh(x @ w)

    args = normal(7, 5), normal(30, 7)
    fast = check(step, *args, mesh=FOUR, in_shardings=P("x"), backend="cpu")
    assert kinds(fast, *args) == {"all-gather": 1, "reduce-scatter": 1}


def in_place(u, steps):
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.1 * (around - 4 * u[1:-1, 1:-1])
    return u


def swapping(u, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = (u[2:, 2:] + u[2:, :-2] + u[:-2, 2:] + u[:-2, :-2] + u[2:, 1:-1]) / 5
        u, v = v, u
    return u.copy()


def periodic(u, steps):
    for _ in range(steps):
        u = (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)) / 4
    return u


def padded(u, steps):
    for _ in range(steps):
        p = np.pad(u, 1, mode="edge")
        u = (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4
    return u


def fluxes(u, steps):
    for _ in range(steps):
        u[0], u[:, -1] = u[1], 0
        u[1:-1] += 0.1 * np.diff(np.diff(u, axis=0) ** 3, axis=0)
    return u


def sensitivity(u, steps):
    return nf.grad(lambda u: np.sum(fluxes(u / 4, steps) ** 2))(u)


@pytest.mark.parametrize("stencil", [in_place, swapping, periodic, padded, fluxes, sensitivity])
@pytest.mark.parametrize(("mesh", "spec"), [(FOUR, P("x")), (SQUARE, P("x", "y"))], ids=str)
def test_a_stencil_sends_halos_only(stencil, mesh, spec):
    u, options = normal(61, 59) / 4, {"mesh": mesh, "in_shardings": (spec, None)}
    fast = nf.jit(stencil, backend="reference", **options)
    assert_same(gathered(fast(u.copy(), 3)), nf.jit(stencil, backend="reference")(u.copy(), 3))
    assert set(kinds(fast, u, 3)) == {"halo exchange"}
    assert all(item.bytes_sent <= 3 * 2 * u[0].nbytes for item in collectives(fast, u, 3))


def test_sharded_arrays_stay_sharded_and_are_written_in_place():
    whole = normal(41, 30)
    made = []

    def block(index):
        made.append(whole[index].shape)
        return whole[index]

    u, fast = TWO.array(whole.shape, P("x"), block), nf.jit(in_place)
    assert made == [(21, 30), (20, 30)]
    for _ in range(5):
        assert fast(u, 2) is u
    assert fast.cache_info().compiles == 1
    np.testing.assert_array_equal(u, in_place(whole, 10))
    np.testing.assert_array_equal(u.shards[1], whole[u.indexes[1]])
    transposed = nf.jit(lambda u: u.T, backend="reference")(u)
    assert (transposed.spec, transposed.shards[0].shape) == (P(None, "x"), (30, 21))


def test_outside_compiled_code_a_sharded_array_acts_as_the_whole():
    def use(u):
        kept, shallow = u.copy(), copy.copy(u)
        u += u == u.max()
        u[0, 1:] = 7
        np.add.at(u, [1, 1], 1)
        assert np.divmod(u, 2, out=(u, None))[0] is u
        with pytest.raises(ValueError, match="ambiguous"):
            bool(u)
        return [u, kept, shallow, 1 - 0.5 * u, -u @ u.T, u.mean(0), np.sum(u), u.tolist(), [*u]]

    got = use(TWO.shard(normal(5, 3), P("x")))
    assert [item.spec for item in got[:3]] == [P("x")] * 3
    assert_same(gathered(got), use(normal(5, 3)), exact=True)


def test_constraints_move_data():
    def f(x):
        return np.cumsum(nf.with_sharding_constraint(np.sort(x, 1), P(None, "x")), 0), x + 1

    x = normal(9, 10)
    fast = check(f, x, mesh=FOUR, in_shardings=P("x"), out_shardings=(None, P()))
    sums, whole = fast(x)
    assert (sums.spec, type(whole)) == (P(None, "x"), np.ndarray)
    assert kinds(fast, x) == {"all-to-all": 1, "all-gather": 1}


def test_a_split_moves_off_an_axis_that_has_to_be_whole():
    def f(x):
        return np.sort(x, 0), np.cumsum(x, 0), np.fft.fft2(x)

    x = normal(9, 10)
    assert set(kinds(check(f, x, mesh=FOUR, in_shardings=P("x")), x)) == {"all-to-all"}


@pytest.mark.parametrize("dtype", [float, complex, np.int8, bool])
@pytest.mark.parametrize("rows", [3, 40])
def test_argmax_sends_only_extremes_and_places(rows, dtype):
    def f(x):
        return x.argmax(0), x.argmin(0), x.argmax(), x[:, 0].argmin()

    x = normal(rows, 4).round().astype(dtype)
    if x.dtype.kind in "fc":
        x[1:, 1], x[:, 2] = np.nan, -np.inf
    assert set(kinds(check(f, x, mesh=FOUR, in_shardings=P("x")), x)) == {"all-reduce"}


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
def test_a_convolution_sends_only_its_edges(mode):
    args = normal(1000), normal(5)
    fast = check(lambda *a: np.convolve(*a, mode), *args, mesh=FOUR, in_shardings=(P("x"), P()))
    assert fast.lower(*args).cost_analysis().collective_bytes < 50 * 8


def test_specs_follow_arguments_however_they_are_passed():
    def f(x, scale=2.0, y=None):
        return x * scale if y is None else y * scale

    x, specs = normal(4, 4), (P("x"), None, P(None, "x"))
    fast = nf.jit(f, mesh=TWO, in_shardings=specs, backend="reference")
    assert [fast(x).spec, fast(x=x).spec, fast(x, y=x + 1).spec] == [P("x"), P("x"), specs[2]]
    moved = nf.jit(lambda x: nf.with_sharding_constraint(x, specs[2]), backend="reference")
    assert moved(fast(x)).spec == specs[2]
    assert_same(gathered(pickle.loads(pickle.dumps(nf.jit(np.sin, mesh=TWO)))(x)), np.sin(x))
    with nf.disable_jit():
        assert_same(fast(x), 2 * x)


def test_what_cannot_be_split_is_gathered_once():
    def f(a, b):
        total = 0.0
        for i in range(len(a)):
            total += a[i, i] * b[i]
        return total, np.linalg.solve(a, b), b[b > 0], np.sort(b)[::-1]

    fast = check(f, normal(7, 7), normal(7), mesh=SQUARE, in_shardings=(P("x", "y"), P("y")))
    assert {item.runs for item in collectives(fast, normal(7, 7), normal(7))} == {1}


def test_a_loop_that_ends_on_sharded_data():
    def solve(a, b):
        x, rounds = np.zeros_like(b), 0
        while np.linalg.norm(residual := b - a @ x) > 1e-8:
            x, rounds = x + residual / 20, rounds + 1
        return x, rounds

    a = normal(9, 9) + 20 * np.eye(9)
    check(solve, a, normal(9), mesh=FOUR, in_shardings=(P("x"), P("x")))
    check(solve, a, normal(9), mesh=TWO, in_shardings=(P(None, "x"), P()))


def test_one_rank_decides_what_rests_on_a_sum_that_each_makes():
    def f(x, shared):
        return np.sin(x) if shared.sum() > 0 else np.cos(x)

    args = normal(6), normal(50)
    assert kinds(check(f, *args, mesh=TWO, in_shardings=(P("x"), P())), *args) == {"broadcast": 1}


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_host_calls_run_once(backend, capsys):
    def f(x, generator):
        print(f"total {x.sum():.0f}")
        if x[0] > 5:
            raise ValueError(f"{x[0]:.1f} is too large")
        return x + generator.normal(size=5) + generator.random()

    fast = nf.jit(f, mesh=TWO, in_shardings=(P("x"), None), backend=backend)
    got = np.asarray(fast(np.arange(5.0), np.random.default_rng(0)))
    assert capsys.readouterr().out == "total 10\n"
    assert_same(got, f(np.arange(5.0), np.random.default_rng(0)))
    with pytest.raises(ValueError, match=r"7\.0 is too large"):
        fast(np.arange(5.0) + 7, np.random.default_rng(0))


def test_transforms_of_a_partitioned_function():
    args = normal(3, 4), normal(4, 6), normal(6), normal(6, 4)
    specs = P(), P(None, "x"), P("x"), P("x")

    def both(block):
        def run(x, *weights):
            gradient = nf.grad(lambda up: block(x, up, *weights[1:]).sum())(weights[0])
            return gradient, nf.vmap(block, (0, None, None, None))(x, *weights)

        return nf.jit(run, backend="reference")(*args)

    got = both(nf.jit(mlp, mesh=TWO, in_shardings=specs))
    assert got[0].spec == P(None, "x")
    assert_same(gathered(got), both(mlp))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shardings": ({"w": P(None, "z")},)}, r"axis 1 of `model\['w'\]` over 'z'"),
        ({"in_shardings": P(None, None, "x")}, r"axis 2 of `model\['w'\]` over 'x'"),
        ({"in_shardings": (P(), P())}, r"`in_shardings` does not fit"),
        ({"out_shardings": P("x", "x")}, r"axis 1 of `result` over 'x'"),
    ],
)
def test_a_spec_that_does_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        nf.jit(lambda model: model["w"] * 2, mesh=TWO, **options)({"w": normal(2, 2)})


def test_a_spec_is_not_taken_for_an_earlier_longer_one():
    with pytest.raises(ValueError, match="axis 1 of `x`, which has no such axis"):
        check(lambda x: -x, normal(3), mesh=TWO, in_shardings=P("x", None))
    check(lambda x: -x, normal(3), mesh=TWO, in_shardings=P("x"))


def test_bad_meshes_and_blocks():
    with pytest.raises(TypeError, match="needs a `Mesh`"):
        nf.jit(mlp, in_shardings=P())
    with pytest.raises(ValueError, match="'x' has size 0"):
        nf.Mesh({"x": 0})
    with pytest.raises(ValueError, match=r"rank 1 has shape \(2,\), not \(1,\)"):
        TWO.array([3], P("x"), lambda index: np.ones(2))
    with pytest.raises(nf.CaptureError, match="cannot use both"):
        nf.jit(nf.jit(lambda x: x + 1, mesh=TWO), mesh=FOUR)(normal(4))


def test_a_product_of_floats_is_not_cut_into_parts():
    x = np.array([1e-300, 1.0, 1e200, 1e200]).repeat(2).reshape(4, 2)
    check(lambda x: (x.prod(0), x[:, 0].prod()), x, mesh=TWO, in_shardings=(P("x"),), exact=True)
