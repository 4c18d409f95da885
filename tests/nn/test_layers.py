"""Layers as trees of parameters."""

import functools

import numpy as np
import pytest
from harness import assert_same, check

import numfuse as nf
from numfuse import nn

KEY = nf.random.key(0)
IDS = np.arange(30).reshape(3, 10) % 7


def network(seed=0, outputs=2):
    keys = nf.random.split(nf.random.key(seed), 3)
    return nn.Chain(
        [
            nn.Embedding.init(keys[0], 7, 4),
            nn.Conv.init(keys[1], 4, 6, (3,), stride=2, padding=[(1, 2)], groups=2),
            nn.Chain([nn.LayerNorm.init(6, eps=0.1), np.tanh]),
            functools.partial(nn.max_pool, window=(2,)),
            nn.Dense.init(keys[2], 6, outputs, use_bias=False),
        ]
    )


def test_a_chain_applies_its_layers_and_only_their_arrays_are_parameters():
    model = network()
    table, filters, bias, scale, shift, weight = nf.tree.leaves(model)
    x = nn.conv(table[IDS], filters, bias, stride=2, padding=[(1, 2)], groups=2)
    want = nn.max_pool(np.tanh(nn.layer_norm(x, scale, shift, eps=0.1)), (2,)) @ weight
    assert_same(model(IDS), want)
    check(lambda model, ids: model(ids), model, IDS, backends=["reference"])


def test_a_model_trains_under_one_compile():
    optimiser, labels = nf.optim.adam(0.05), np.eye(3, dtype=int)

    @nf.jit(strict=True)
    def step(model, state):
        loss, grads = nf.value_and_grad(lambda m: nn.cross_entropy(m(IDS), labels).mean())(model)
        updates, state = optimiser.update(grads, state)
        return nf.optim.apply_updates(model, updates), state, loss

    model = network()
    state = optimiser.init(model)
    for _ in range(80):
        model, state, loss = step(model, state)
    assert loss < 0.02
    np.testing.assert_array_equal(model(IDS).argmax(-1), labels)
    assert step.cache_info().compiles == 1


def test_new_layers_keep_the_variance_of_their_input():
    x = nf.random.normal(nf.random.key(1), (20, 12, 12, 40))
    for layer in (nn.Dense.init(KEY, 40, 90), nn.Conv.init(KEY, 40, 30, (3, 3), groups=2)):
        assert layer(x).var() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Dense.init(KEY, 3, 2)(np.ones((3, 4))), ValueError, r"\(\.\.\., 3\), not"),
        (lambda: nn.Dense.init(KEY, 0, 2), ValueError, "`inputs` must be at least 1"),
        (lambda: nn.Conv.init(KEY, 3, 4, (3,), groups=2), ValueError, "2 groups"),
        (lambda: nn.Conv.init(KEY, 3, 4, 3), TypeError, "`window` must be a tuple"),
        (lambda: nn.Embedding.init(KEY, 3, 2)([0, -1]), IndexError, "from 0 to 2"),
        (lambda: nn.Chain(nn.relu), TypeError, "a list of layers"),
        (lambda: nn.Chain([np.ones(2)]), TypeError, "not a ndarray"),
    ],
)
def test_wrong_arguments_are_explained(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
