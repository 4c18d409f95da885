"""What the tests of sharding share."""

import collections

import numpy as np
from harness import agree

import numfuse as nf

MESHES = [nf.Mesh({"x": 2}), nf.Mesh({"x": 4}), nf.Mesh({"x": 2, "y": 2})]
TWO, FOUR, SQUARE = MESHES


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def gathered(tree):
    if isinstance(tree, nf.ShardedArray):
        return np.array(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map(gathered, tree))
    return {key: gathered(item) for key, item in tree.items()} if type(tree) is dict else tree


def check(function, *args, mesh, in_shardings, backend="reference", exact=False, **options):
    """Partition a function, and compare it with NumPy. Returns the compiled one."""
    fast = nf.jit(function, mesh=mesh, in_shardings=in_shardings, backend=backend, **options)
    agree(lambda *given: gathered(fast(*given)), function, *args, exact=exact)
    return fast


def collectives(fast, *args):
    return fast.lower(*args).cost_analysis().collectives


def kinds(fast, *args):
    """How many collectives of each kind the program has."""
    return collections.Counter(item.title.split(" over ")[0] for item in collectives(fast, *args))


def random_spec(random, mesh, ndim):
    entries = [[] for _ in range(ndim)]
    for name in random.sample(mesh.axis_names, len(mesh.axis_names)):
        if ndim and random.random() < 0.85:
            random.choice(entries).append(name)
    return nf.P(*entries)
