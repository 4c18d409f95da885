"""`nn.save` and `nn.load`."""

import array
import collections
import copy
import errno
import functools
import itertools
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass

import jax
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from harness import assert_same
from safetensors.numpy import load_file, save_file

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


class Holder:
    def __init__(self, part):
        self.weight, self.part = np.ones(2), part


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


class Tagged(np.ndarray):
    pass


def tagged(x):
    made = x.view(Tagged)
    made.scale = x.sum()
    return made


def used(generator, x):
    for _ in range(int(x.sum())):
        generator.normalvariate(0, 1) if type(generator) is random.Random else generator.normal()
    return generator


def draws(generator):
    generator = copy.deepcopy(generator)
    children = generator.spawn(1) if hasattr(generator, "spawn") else []
    return [one.random() for one in (generator, *children)]


def frame(x):
    columns = {"x": x, "name": x.astype(str), 3: x.astype(int).astype("M8[s]")}
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays([x * 2, x.astype(str)]))


def sparse(format):
    return (lambda x: scipy.sparse.coo_array(np.diag(x, 1)).asformat(format)), lambda m: m.toarray()


def records(x):
    dtype = [("a", ">f4"), ("b", [("c", "i2", 2)]), ("s", "S3"), ("t", "m8[D]")]
    return np.rec.array([(v, ([v, 1],), str(v), int(v)) for v in x], dtype)


HOLDERS = {
    "device": (lambda x: nf.device_put(x, "xla"), np.asarray),
    "sharded": (lambda x: nf.Mesh({"x": 2}).shard(np.outer(x, x), nf.P(None, "x")), np.asarray),
    "jax": (jax.numpy.asarray, np.asarray),
    "jax key": (lambda x: jax.random.key(int(x.sum())), lambda k: jax.random.bits(k).item()),
    "bfloat16": (lambda x: x.astype(ml_dtypes.bfloat16), np.asarray),
    **{format: sparse(format) for format in ("csr", "coo", "dia", "bsr", "lil")},
    "series": (lambda x: pd.Series(x, x.astype(str)), lambda s: list(s.items())),
    "frame": (frame, lambda f: (f.to_csv(), str(f.dtypes))),
    "records": (records, lambda r: r.tobytes()),
    "masked": (lambda x: np.ma.array(x, mask=x > 1, fill_value=x[0]), lambda m: m.filled()),
    "subclass": (tagged, lambda t: (np.asarray(t), t.scale)),
    "user dict": (lambda x: collections.UserDict(w=x), dict),
    "deque": (lambda x: collections.deque([x], 3), lambda d: (list(d), d.maxlen)),
    "slots": (Slotted, lambda s: s.values),
    "set": (lambda x: {(v, "a") for v in x.tolist() if v}, sorted),
    "array": (lambda x: array.array("d", x[x > 0]), list),
    "method": (lambda x: nn.Dense(np.diag(x)).__call__, lambda f: f(np.ones(4))),
    "generator": (lambda x: used(np.random.default_rng(int(x[0])), x), draws),
    "philox": (lambda x: used(np.random.Generator(np.random.Philox(1)), x), draws),
    "random state": (lambda x: used(np.random.RandomState(0), x), lambda r: copy.copy(r).normal()),
    "random": (lambda x: used(random.Random(0), x), draws),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_numbers_come_back_whatever_holds_them(kind, path):
    hold, read = HOLDERS[kind]
    saved, like = Holder(hold(np.array([3.0, 0, 1, 5]))), Holder(hold(np.zeros(4)))
    nn.save(path, saved)
    loaded = nn.load(path, like).part
    assert type(loaded) is type(saved.part)
    assert_same(read(loaded), read(saved.part), exact=True)
    assert_same(read(like.part), read(hold(np.zeros(4))), exact=True)


@pytest.mark.parametrize(
    "part",
    [
        (lambda table: lambda x: x + table)(np.ones(2)),
        functools.partial(np.add, np.ones(2)),
        nf.jit(lambda x, table=IDS: x + table),
        np.random.default_rng(0).normal,
        np.array([1.5, None]),
        pd.Series([1, 2], dtype="category"),
        itertools.count(),
        2**70,
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path(part, path):
    with pytest.raises(TypeError, match=r"'layers\.0\.part' is"):
        nn.save(path, {"layers": [Holder(part)]})


def test_settings_come_from_the_model_and_methods_are_the_loaded_objects(path):
    class Trainer(Holder):
        static_fields = ("data",)

        def __init__(self, scale):
            schedule = nf.optim.piecewise_constant_schedule(1, {2: 0.5})
            super().__init__([nf.optim.adamw(schedule), nf.jit(nn.relu), jax.nn.relu, np.sum, path])
            self.weight, self.run, self.data = scale * self.weight, self.total, itertools.count()

        def total(self):
            return self.weight.sum()

    nn.save(path, Trainer(3))
    assert list(nn.load(path)) == ["weight"]
    loaded = nn.load(path, like := Trainer(0))
    assert (loaded.run(), loaded.part) == (6, like.part) and loaded.data is like.data


def test_what_is_held_twice_is_stored_and_loaded_once(path):
    def model(value):
        layer, rng = Holder(np.full(2, value)), np.random.default_rng(0)
        return [layer, layer, layer.part, rng, rng]

    nn.save(path, model(7.0))
    assert "0.part" in load_file(path) and "2" not in load_file(path)
    assert (named := nn.load(path))["2"] is named["0.part"]
    first, second, part, *generators = nn.load(path, model(0.0))
    assert first is second and first.part is part and generators[0] is generators[1]
    apart = nn.load(path, [copy.deepcopy(item) for item in model(0.0)])
    assert apart[0].part is not apart[2] and list(apart[2]) == list(part) == [7, 7]


def test_a_file_of_version_1_opens_whole(path):
    """That had no metadata, each place of a tied array, and nothing for other holders."""

    class Old:
        static_fields = ("eps",)

        def __init__(self):
            self.encoder = self.decoder = np.zeros(2)
            self.eps, self.rng, self.masked = 0.5, np.random.default_rng(0), np.ma.zeros(1)
            self.pair = collections.namedtuple("Pair", "count rest")(0, {1: np.float32(0)})
            self.shifted = functools.partial(np.add, np.ones(2))

    old = {"encoder": [1.0, 2], "decoder": [1.0, 2], "eps": 0.25, "masked": [4.0], "pair.count": 3}
    old = {name: np.array(x) for name, x in (old | {"pair.rest.1": np.float32(5)}).items()}
    save_file(old, path)
    with pytest.warns(UserWarning, match="left out .*'rng', 'shifted'"):
        model = nn.load(path, like := Old())
    assert model.encoder is model.decoder and model.rng is like.rng
    assert (list(model.encoder), model.pair, model.masked[0]) == ([1, 2], (3, {1: 5}), 4)
    save_file({"a": np.ones(2), "b": np.zeros(2)}, path)
    with pytest.warns(UserWarning, match="untied: 'a' and 'b'"):
        assert_same(nn.load(path, dict.fromkeys("ab", np.ones(2))), load_file(path))


def test_arrays_are_written_and_read_without_a_copy(path):
    grid = np.arange(4e6).reshape(4, -1)
    tree = [grid, grid.T, grid.astype(">f8"), nf.Mesh({"x": 2}).shard(grid.T, nf.P("x"))]
    tracemalloc.start()
    try:
        nn.save(path, tree)
        assert tracemalloc.get_traced_memory()[1] < grid.nbytes / 2
        loaded = nn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 4.5 * grid.nbytes
    finally:
        tracemalloc.stop()
    assert all(map(np.array_equal, loaded.values(), tree))


def test_a_draft_is_deleted_only_once_its_writer_is_dead(path):
    code = (
        "import os, numfuse as nf\nos.fsync = lambda _: input('writing\\n')\nnf.nn.save('m', 1.0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=path.parent, **pipes) as writer:
        assert writer.stdout.readline() == b"writing\n"
        nn.save(path, 1.0)
        assert len(list(path.parent.iterdir())) == 2
        writer.send_signal(signal.SIGKILL)
    nn.save(path, 1.0)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_compiled_loop_can_save(path):
    @nf.jit(backend="reference")
    def run(model, steps):
        for _ in range(steps):
            model = nf.tree.map(lambda leaf: leaf + 1, model)
            nn.save(path, model)
        return nn.load(path, model)

    model = run(nn.Dense(*[np.zeros(2)] * 2), 3)
    assert_same(model, nn.Dense(*[np.full(2, 3.0)] * 2))
    assert model.weight is model.bias
