"""Layers as trees of parameters, and their files."""

import errno
import functools
import os
from dataclasses import dataclass

import numpy as np
import pytest
from harness import assert_same, check
from safetensors.numpy import load_file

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


@dataclass
class Checkpoint:
    model: nn.Chain
    state: tuple
    epoch: int
    extras: dict


@pytest.fixture
def path(tmp_path):
    nn.save(tmp_path / "model.safetensors", network())
    return tmp_path / "model.safetensors"


def test_a_checkpoint_comes_back_with_every_value_and_type(path):
    def checkpoint(seed):
        model, grid = network(seed), np.arange(6.0).reshape(2, 3) + seed
        extras = {"transposed": grid.T, "swapped": grid.astype(">f8")[::-1], "rate": seed / 2}
        state = nf.tree.map(lambda leaf: leaf + seed, nf.optim.adam(0.1).init(model))
        return Checkpoint(model, state, seed, extras)

    saved = checkpoint(3)
    nn.save(path, saved)
    loaded = nn.load(path, like=checkpoint(0))
    saved.extras["swapped"] = saved.extras["swapped"].astype(float)
    assert_same(nf.tree.leaves(loaded), nf.tree.leaves(saved), exact=True)
    assert_same((loaded.epoch, loaded.model(IDS)), (3, saved.model(IDS)), exact=True)
    assert {"epoch", "model.layers.2.layers.0.bias", "state.0.count"} < set(load_file(path))
    assert_same(nn.load(path)["extras.transposed"], saved.extras["transposed"])


def test_a_file_that_does_not_fit_is_explained(path):
    with pytest.raises(
        ValueError, match=r"'layers.4.weight' is float32\(6, 2\), not float32\(6, 5"
    ):
        nn.load(path, network(outputs=5))
    with pytest.raises(ValueError, match=r"'weight' is missing; .* is unexpected; and 3 more"):
        nn.load(path, nn.Dense.init(KEY, 2, 2))
    with pytest.raises(FileNotFoundError, match="absent"):
        nn.load(path.with_name("absent"))
    for contents in (path.read_bytes()[:-1], b"", b"these are not weights"):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"model\.safetensors as safetensors"):
            nn.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    with pytest.raises(TypeError, match="'name' is str"):
        nn.save(path, {"name": "text"})
    with pytest.raises(TypeError, match="cannot store"):
        nn.save(path, [np.ones(2, np.complex128)])
    with pytest.raises(ValueError, match=r"'a\.b' is already taken"):
        nn.save(path, {"a.b": 1.0, "a": {"b": 2.0}})
    with pytest.raises(FileExistsError, match="not a regular file"):
        nn.save(path.parent, network())
    with pytest.raises(FileNotFoundError, match="absent/model"):
        nn.save(path.parent / "absent" / "model", network())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        nn.save(path, network(1))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    nn.save(link, {"x": np.ones(1)})
    assert link.is_symlink()
    assert (list(nn.load(path)), path.stat().st_mode & 0o777) == (["x"], 0o640)
