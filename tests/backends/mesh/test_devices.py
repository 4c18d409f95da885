"""Meshes of XLA's host devices."""

import pickle
import re

import numpy as np
import pytest
from backends.mesh import test_propagation as programs
from backends.mesh.kit import MESHES, TWO, check, gathered, normal
from harness import assert_same

import numfuse as nf
from numfuse import P

pytestmark = pytest.mark.thorough


def count(operation, fast, *args):
    text = fast.lower(*args).as_text("optimized_hlo")
    return len(re.findall(rf" {operation}(-start)?\(", text))


def test_a_tensor_parallel_block_has_one_all_reduce():
    args = normal(4, 8, 6), normal(6, 10), normal(10), normal(10, 6)
    specs = P(), P(None, "x"), P("x"), P("x")
    fast = check(programs.mlp, *args, mesh=TWO, in_shardings=specs, backend="xla")
    assert (count("all-reduce", fast, *args), count("all-gather", fast, *args)) == (1, 0)
    assert "all-reduce over 'x'" in fast.explain(*args)


@pytest.mark.parametrize("rows", [12, 11])
def test_a_stencil_stays_on_the_devices(rows):
    u = normal(rows, 8)
    fast = check(programs.in_place, u, 3, mesh=TWO, in_shardings=(P("x"), None), backend="xla")
    sharded = nf.jit(lambda u: u + 1, mesh=TWO, out_shardings=P("x"), backend="xla")(u)
    assert fast(sharded, 2) is sharded
    assert_same(np.array(sharded), programs.in_place(u + 1, 2))
    assert sharded.shards[0].shape == (6, 8)
    if rows == 12:
        assert [part.data.shape for part in sharded.buffer.addressable_shards] == [(6, 8)] * 2
        assert count("collective-permute", fast, u, 3) > 0 == count("all-gather", fast, u, 3)


def test_swapped_buffers_are_not_gathered():
    u = normal(12, 8)
    fast = check(programs.swapping, u, 3, mesh=TWO, in_shardings=(P("x"), None), backend="xla")
    assert count("all-gather", fast, u, 3) == 0


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_scatter_whose_indexes_do_not_divide(mesh):
    def f(places, terms):
        sums, last = np.zeros(3), np.zeros(3)
        np.add.at(sums, places, terms)
        last[places] = terms
        return sums, last

    check(f, np.arange(7) % 3, normal(7), mesh=mesh, in_shardings=P(mesh.axis_names), backend="xla")


def test_arrays_are_copied_and_pickled():
    u = nf.jit(np.negative, mesh=TWO, in_shardings=P("x"), backend="xla")(normal(4))
    copies = [u.copy(), pickle.loads(pickle.dumps(u))]
    u += 1
    assert_same(gathered([u, *copies]), [1 - normal(4), -normal(4), -normal(4)])


def test_training_and_its_checks():
    step, weights = nf.value_and_grad(programs.cross_entropy), [normal(6, 5), normal(5, 3)]
    images, labels = normal(10, 2, 3), np.arange(10) % 3
    fast = nf.jit(step, mesh=TWO, in_shardings=(P(), P("x"), P("x")), backend="xla")
    assert_same(fast(weights, TWO.shard(images, P("x")), labels), step(weights, images, labels))
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        fast(weights, images, np.arange(10))


def test_collectives_give_what_threads_give():
    def body(x):
        shifted = nf.ppermute(x, "x", [(0, 1)]) + nf.axis_index("x")
        parts = nf.psum_scatter(nf.all_gather(x, "x", tiled=True), "x", tiled=True)
        while x[0, 0] < 3:
            x = x + 1
        return nf.all_to_all(shifted * parts, "x", 1, 1, tiled=True) * nf.pmax(x, "x") + nf.psum(
            x, "x"
        )

    mapped = nf.shard_map(body, mesh=TWO, in_specs=P("x"), out_specs=P("x"))

    def both(x):
        return mapped(x), nf.grad(lambda x: np.sum(mapped(x) ** 2))(x)

    got, want = (nf.jit(both, backend=name)(normal(4, 6)) for name in ("xla", "reference"))
    assert_same(gathered(got), gathered(want))
    total = nf.pmap(lambda x: nf.psum(x, "i"), "i", backend="xla")
    assert np.asarray(total(np.array([1.0, 2.0]))).tolist() == [3, 3]
    assert count("all-reduce", total, np.ones((2, 5))) == 1


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_refusals():
    with pytest.raises(nf.CaptureError, match="XLA on a mesh cannot run"):
        nf.jit(lambda x: print(x), mesh=TWO, backend="xla")(normal(4))
