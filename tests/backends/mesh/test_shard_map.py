"""`shard_map`, `pmap` and the collectives, against what they are defined to give."""

import numpy as np
import pytest
from backends.mesh.kit import FOUR, SQUARE, TWO, gathered, kinds, normal
from harness import assert_same

import numfuse as nf
from numfuse import P
from numfuse.backends.reference import Reference
from numfuse.ir.interpreter import interpret
from numfuse.transforms.partitioning.unmapping import without_mesh

RING = [(at, (at + 1) % 4) for at in range(4)]
# Each collective on a block of shape (4, 8), and the same on the stack of all four blocks.
COLLECTIVES = {
    "psum": (lambda b, n: nf.psum(b, n), lambda s: [s.sum(0)] * 4),
    "pmean": (lambda b, n: nf.pmean(b, n), lambda s: [s.mean(0)] * 4),
    "pmax": (lambda b, n: nf.pmax(b, n), lambda s: [s.max(0)] * 4),
    "pmin": (lambda b, n: nf.pmin(b, n), lambda s: [s.min(0)] * 4),
    "gather": (lambda b, n: nf.all_gather(b, n, axis=1), lambda s: [s.swapaxes(0, 1)] * 4),
    "gather tiled": (
        lambda b, n: nf.all_gather(b, n, axis=1, tiled=True),
        lambda s: [np.concatenate(list(s), 1)] * 4,
    ),
    "scatter": (lambda b, n: nf.psum_scatter(b, n), lambda s: list(s.sum(0))),
    "scatter tiled": (
        lambda b, n: nf.psum_scatter(b, n, scatter_dimension=1, tiled=True),
        lambda s: np.split(s.sum(0), 4, 1),
    ),
    "to all": (lambda b, n: nf.all_to_all(b, n, 0, 1), lambda s: [s[:, k].T for k in range(4)]),
    "to all tiled": (
        lambda b, n: nf.all_to_all(b, n, 1, 0, tiled=True),
        lambda s: np.split(s.reshape(16, 8), 4, 1),
    ),
    "ring": (lambda b, n: nf.ppermute(b, n, RING), lambda s: list(np.roll(s, 1, 0))),
    "pair": (
        lambda b, n: nf.ppermute(b, n, [(3, 1)]),
        lambda s: [s[3] * (k == 1) for k in range(4)],
    ),
    "index": (lambda b, n: b * nf.axis_index(n), lambda s: [s[k] * k for k in range(4)]),
}


def interpreted(function):
    return nf.jit(function, backend="reference")


def all_collectives(mesh, names):
    def body(block):
        return [collective(np.sin(block), names) for collective, _ in COLLECTIVES.values()]

    return nf.shard_map(body, mesh=mesh, in_specs=P(names), out_specs=P(names))


def all_definitions(x):
    stack = np.sin(x).reshape(4, 4, 8)
    return [np.concatenate(definition(stack)) for _, definition in COLLECTIVES.values()]


def weighed(function):
    def total(x):
        return sum([np.sum(np.cos(np.arange(y.size)) * y.ravel() ** 2) for y in function(x)])

    return total


@pytest.mark.parametrize(
    ("mesh", "names", "backend"), [(FOUR, "x", "cpu"), (SQUARE, ("y", "x"), "reference")]
)
def test_each_collective(mesh, names, backend):
    x = normal(16, 8)
    fast = nf.jit(all_collectives(mesh, names), backend=backend)
    assert_same(gathered(fast(x)), all_definitions(x))


def test_derivatives_and_batches_of_each_collective():
    x, mapped = normal(16, 8), all_collectives(SQUARE, ("y", "x"))

    def transforms(function):
        def run(x):
            total = weighed(function)
            return nf.jvp(nf.grad(total), (x,), (x[::-1],)), nf.vmap(function)(np.stack([x, x * 2]))

        return gathered(interpreted(run)(x))

    assert_same(transforms(mapped), transforms(all_definitions), is_whole_program=True)


def test_collectives_work_across_the_elements_of_vmap():
    def body(block):
        return [collective(np.sin(block), "i") for collective, _ in COLLECTIVES.values()]

    def mapped(x):
        stacks = nf.vmap(body, axis_name="i")(x.reshape(4, 4, 8))
        return [np.concatenate(list(stack)) for stack in stacks]

    def with_gradient(function):
        return interpreted(lambda x: (function(x), nf.grad(weighed(function))(x)))(normal(16, 8))

    assert_same(with_gradient(mapped), with_gradient(all_definitions), is_whole_program=True)


@pytest.mark.parametrize("inner", [nf.vmap, nf.pmap])
def test_named_axes_nest(inner):
    def body(x):
        while nf.pmax(x.max(), ("i", "j")) > 0.5:
            x = x / 2
        return nf.pmean(x, ("i", "j")) + nf.psum(x, "j") * nf.axis_index("i") + nf.psum(x, "i")

    x = np.linspace(0, 2, 24).reshape(2, 3, 4)
    got = nf.pmap(inner(body, axis_name="j"), "i", backend="reference")(x)
    x, index = x / 4, np.arange(2).reshape(2, 1, 1)
    want = x.mean((0, 1)) + x.sum(1, keepdims=True) * index + x.sum(0)
    assert_same(np.array(got), want)


def test_vmap_refuses_a_collective_that_only_some_elements_reach():
    with pytest.raises(nf.CaptureError, match="cannot combine them"):
        interpreted(nf.vmap(uneven_branch, axis_name="x"))(normal(4, 3))


def test_one_graph_can_do_the_work_of_all_ranks():
    x = normal(16, 8)
    graph = all_collectives(SQUARE, ("y", "x")).lower(x)._stages.optimised
    assert_same(interpret(without_mesh(graph), [x]), all_definitions(x))


def test_a_collective_stays_within_its_axis():
    def body(block):
        return nf.psum(block, "y"), nf.psum(block, "x"), nf.psum(1, ("x", "y"))

    specs = P("x"), P(None, "y"), P()
    x = normal(4, 6)
    got = interpreted(nf.shard_map(body, mesh=SQUARE, in_specs=P("x", "y"), out_specs=specs))(x)
    assert_same(gathered(got), (x[:, :3] + x[:, 3:], x[:2] + x[2:], 4))


def test_large_sums_are_scattered_and_any_dtype_will_do():
    def body(x, flags, small):
        return nf.psum({"x": x, "flags": flags, "small": small}, "x")

    x, small = normal(4, 5003), np.arange(4, dtype=np.float16)[:, None]
    fast = nf.shard_map(body, mesh=FOUR, in_specs=P("x"), out_specs=P())
    got = fast(x, x > 0, small)
    want = {"flags": (x > 0).sum(0)[None], "small": small.sum(0)[None], "x": x.sum(0)[None]}
    assert_same(dict(sorted(got.items())), want)
    assert kinds(fast, x, x > 0, small) == {"all-reduce": 3}
    assert fast.lower(x, x > 0, small).cost_analysis().collective_bytes < 3.1 * x[0].nbytes


def loss(w, x):
    return np.mean(np.tanh(x @ w) ** 2)


def test_gradients_of_what_ranks_share():
    w, x = normal(3, 2), normal(8, 3)

    def sharded(w, scale, x):
        def body(w, x):
            return nf.pmean(loss(w * scale, x), "x"), w * 2

        total, doubled = nf.shard_map(body, mesh=SQUARE, in_specs=(P(), P("x")), out_specs=P())(
            w, x
        )
        return total + np.sum(doubled**2)

    def plain(w, scale, x):
        return loss(w * scale, x) + np.sum((w * 2) ** 2)

    got, want = (interpreted(nf.grad(f, (0, 1, 2)))(w, 1.5, x) for f in (sharded, plain))
    assert_same(gathered(got), want)


def test_gradients_inside_follow_jax():
    """With `check_vma`, a shared argument's gradient is summed. Without, it is each rank's own."""
    w, x = normal(3, 2), normal(8, 3)
    whole, halves = (interpreted(nf.grad(loss))(w, x)), np.split(x, 2)

    def run(body, **options):
        mapped = nf.shard_map(body, mesh=TWO, in_specs=(P(), P("x")), out_specs=P("x"), **options)
        return np.asarray(interpreted(mapped)(w, x))

    def of_mean(w, x):
        return nf.grad(lambda w: nf.pmean(loss(w, x), "x"))(w)

    own = np.concatenate([interpreted(nf.grad(loss))(w, half) for half in halves])
    assert_same(run(of_mean), np.tile(whole, (2, 1)))
    assert_same(run(nf.grad(loss)), np.tile(2 * whole, (2, 1)))
    assert_same(run(nf.grad(loss), check_vma=False), own)
    assert_same(run(of_mean, check_vma=False), own)


def test_pmap():
    def step(w, x, power):
        return nf.pmean(nf.grad(loss)(w, x), "batch"), x.sum(1) ** power + nf.axis_index("batch")

    w, x = normal(3, 2), normal(4, 2, 3)
    mapped = nf.pmap(
        step, "batch", in_axes=(None, 1, None), out_axes=(None, 1), backend="reference"
    )
    gradient, sums = mapped(w, x, 2)
    assert_same(gradient, interpreted(nf.grad(loss))(w, x.reshape(8, 3)))
    assert_same(np.asarray(sums), x.sum(2) ** 2 + np.arange(2))
    assert sorted(sums.shards) == [0, 1]
    assert_same(
        nf.pmap(np.sum, in_axes=1, backend="reference")(sums)[1], np.asarray(sums)[:, 1].sum()
    )


def test_each_rank_takes_its_own_way_and_writes_its_own_block():
    def collatz(values):
        steps = 0
        for at in range(len(values)):
            while values[at] != 1:
                values[at] = values[at] // 2 if values[at] % 2 == 0 else 3 * values[at] + 1
                steps += 1
        return np.array([steps]), nf.psum(steps, "x")

    values = np.array([27, 1, 6, 7])
    steps, total = nf.shard_map(collatz, mesh=TWO, in_specs=P("x"), out_specs=(P("x"), P()))(values)
    assert (np.asarray(steps).tolist(), total, values.tolist()) == ([111, 24], 135, [1] * 4)


def test_a_loop_may_end_on_a_collective():
    def halve(x):
        while nf.pmax(x.max(), "x") > 1:
            x = x / 2
        return x

    mapped = nf.shard_map(halve, mesh=TWO, in_specs=P("x"), out_specs=P("x"))
    assert np.asarray(interpreted(mapped)(np.array([1.0, 8.0]))).tolist() == [0.125, 1.0]


def test_each_rank_makes_its_own_host_calls(capsys):
    def body(x):
        nf.host_call(lambda x: print(x[0], end=""), None, x)
        return x

    interpreted(nf.shard_map(body, mesh=TWO, in_specs=P("x"), out_specs=P("x")))(np.arange(4))
    assert sorted(capsys.readouterr().out) == ["0", "2"]


def uneven_branch(x):
    return nf.psum(x, "x") if x[0] > 0 else x


@pytest.mark.parametrize(
    ("body", "in_specs", "out_specs", "error", "message"),
    [
        (np.sin, P(None, "x"), P(), ValueError, r"axis 1 of `x`, of size 3, over 'x'"),
        (np.sin, P("z"), P(), ValueError, r"axis 0 of `x` over 'z', but the mesh has only 'x'"),
        (np.sin, P(None, None, "x"), P(), ValueError, r"axis 2 of `x` over 'x', but it has 2 axes"),
        (np.sin, P("x", "x"), P(), ValueError, r"axis 1 of `x` over 'x', which already splits"),
        (np.sin, (P(), P()), P(), ValueError, r"`in_specs` does not fit"),
        (np.sum, P("x"), P("x"), ValueError, r"axis 0 of `result`"),
        (
            np.sin,
            P("x"),
            P(),
            ValueError,
            r"`result` says that it is the same .* 'x', but it may differ",
        ),
        (lambda x: nf.psum(x, "y"), P("x"), P(), NameError, r"axis named 'y'"),
        (lambda x: uneven_branch(x[0]), P("x"), P("x"), nf.CaptureError, r"may go another way"),
        (lambda x: nf.psum(x[x > 0], "x"), P("x"), P(), nf.CaptureError, r"another shape"),
        (lambda x: nf.psum_scatter(x.T, "x"), P("x"), P("x"), ValueError, r"has size 3"),
        (lambda x: nf.ppermute(x, "x", [(0, 1), (1, 1)]), P("x"), P("x"), ValueError, r"unique"),
    ],
)
def test_refusals(body, in_specs, out_specs, error, message):
    mapped = nf.shard_map(lambda x: body(x), mesh=TWO, in_specs=in_specs, out_specs=out_specs)
    with pytest.raises(error, match=message):
        nf.jit(mapped, backend=Reference())(normal(4, 3))
