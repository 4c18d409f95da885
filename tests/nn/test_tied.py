"""An array that a model holds twice is one parameter."""

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse import nn, optim

W, B = np.array([1.0, -2.0, 0.5, 3.0]), np.array([0.5, 0.25, -1.0, 2.0])
OPTIMISER = optim.chain(optim.clip_by_global_norm(1.0), optim.trace(0.5), optim.adamw(0.1))


class Tied:
    def __init__(self, weight=W, bias=B):
        self.encoder, self.bias, self.decoder = weight, bias, weight


def loss(model):
    return (np.sin(model.encoder) * model.decoder**2 + model.bias * model.encoder).sum()


def loss_of_pair(pair):
    return loss(Tied(*pair))


def train(model, steps, loss=loss):
    state = OPTIMISER.init(model)
    for step in range(steps):
        if step != 1:
            updates, state = OPTIMISER.update(nf.grad(loss)(model), state, model)
            model = optim.apply_updates(model, updates)
    return model


def interpreted(function):
    return nf.jit(function, backend="reference", strict=True)


def assert_tied(model, pair):
    assert model.encoder is model.decoder
    assert_same([np.asarray(model.encoder), np.asarray(model.bias)], list(pair))


@pytest.mark.parametrize("wrap", [lambda f: f, nf.jit(strict=True)], ids=["python", "jit"])
def test_training_is_that_of_the_model_with_one_array(wrap):
    assert_tied(wrap(train)(Tied(), 5), train((W, B), 5, loss_of_pair))


def test_every_derivative_is_for_the_one_array():
    pair, direction = (W, B), (B + 1, W - 1)
    slope = nf.grad(loss_of_pair)
    assert_tied(nf.grad(loss)(Tied()), slope(pair))
    assert_tied(nf.vjp(loss, Tied())[1](1.0)[0], slope(pair))
    assert_tied(nf.jacfwd(loss)(Tied()), slope(pair))
    curved = nf.jvp(nf.grad(loss), (Tied(),), (Tied(*direction),))[1]
    assert_tied(curved, nf.jvp(slope, (pair,), (direction,))[1])
    batch = np.stack([W, B]), np.stack([B, W])
    assert_tied(nf.vmap(nf.grad(loss))(Tied(*batch)), nf.vmap(slope)(batch))
    assert_tied(nf.stop_gradient(Tied()), pair)


def test_separate_arguments_are_not_tied():
    assert_same(nf.grad(lambda a, b: (a + 2 * b).sum(), (0, 1))(B, B), (B * 0 + 1, B * 0 + 2))


@pytest.mark.parametrize("wrap", [lambda f: f, interpreted], ids=["python", "jit"])
def test_a_tied_array_cannot_move_two_ways(wrap):
    updates = Tied(B, W)
    updates.decoder = B.copy()
    assert_tied(wrap(optim.apply_updates)(Tied(), updates), (W + B, B + W))
    updates.decoder[0] += 1
    with pytest.raises(ValueError, match=r"encoder` and .*decoder` differ"):
        wrap(optim.apply_updates)(Tied(), updates)
    with pytest.raises(ValueError, match=r"tangents\[0\]\.decoder"):
        wrap(lambda model, updates: nf.jvp(loss, (model,), (updates,)))(Tied(), updates)


def test_it_is_one_leaf():
    leaves, structure = nf.tree.flatten(Tied())
    assert_same(leaves, [W, B])
    assert_tied(structure.unflatten([B, W]), (B, W))
    assert optim.global_norm(Tied()) == pytest.approx(np.sqrt(W @ W + B @ B))
    model = Tied(W.copy(), B.copy())
    nf.tree.map(lambda leaf, rate: leaf.__imul__(rate), model, Tied(2.0, 3.0))
    assert_tied(model, (2 * W, 3 * B))
    untied = Tied()
    untied.decoder = B
    assert structure != nf.tree.structure(untied)
    assert_same(nf.tree.leaves(nf.tree.map(np.add, Tied(), untied)), [2 * W, 2 * B, W + B])
    rows = [{"a": W, "b": W}, {"a": W, "b": B}]
    columns = nf.tree.transpose(nf.tree.structure([0, 0]), None, rows)
    assert_same(columns, {"a": [W, W], "b": [W, B]})


def test_a_tie_that_depends_on_the_data_is_refused_where_it_holds():
    @interpreted
    def count(model, ties):
        model = [model[0], model[0] if ties > 0 else model[1]]
        return len(nf.tree.leaves(model))

    assert count([W, B], 0) == 2
    with pytest.raises(nf.CaptureError, match="one parameter"):
        count([W, B], 1)


def test_a_layer_that_is_used_twice_is_one_layer():
    layer = nn.Dense(np.eye(4), B)
    model = train(nn.Chain([layer, np.tanh, layer]), 3, lambda model: model(W).sum())
    assert_same(model.layers[0], train(layer, 3, lambda one: one(np.tanh(one(W))).sum()))
    assert model.layers[0].weight is model.layers[2].weight
    with pytest.raises(TypeError, match=r"layers\[1\]` is held twice"):
        OPTIMISER.init(nn.Chain([nn.Dense(np.eye(4), np.float64(1))] * 2))


def test_it_stays_tied_in_shards():
    mesh, want = nf.Mesh({"x": 2}), train((W, B), 1, loss_of_pair)
    model = mesh.shard(Tied(), nf.P("x"))
    assert len(nf.tree.leaves(model)) == 2
    assert_tied(trained := train(model, 1), want)
    assert trained.encoder.spec == nf.P("x")
    on_ranks = nf.shard_map(nf.grad(loss), mesh=mesh, in_specs=nf.P("x"), out_specs=nf.P("x"))
    assert_tied(on_ranks(model), nf.grad(loss_of_pair)((W, B)))
    with pytest.raises(ValueError, match="one tied array"):
        mesh.shard({"a": W, "b": W}, {"a": nf.P("x"), "b": nf.P()})
