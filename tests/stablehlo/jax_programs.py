"""Lowers JAX functions, and compares their imports with what XLA computes."""

import jax
import numpy as np

import numfuse as nf

TOLERANCES = {2: 2e-2, 4: 2e-5, 8: 1e-11}  # By the size of a real component.


def sample(shape, dtype=np.float64, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 10)}[dtype.kind]
        return rng.integers(low, high, shape).astype(dtype)
    imaginary = 1j * rng.normal(size=shape) if dtype.kind == "c" else 0
    return np.asarray(rng.normal(size=shape) + imaginary).astype(dtype)


def lowered(function, *args):
    with jax.enable_x64(True):
        return jax.jit(function, keep_unused=True).lower(*args).as_text()


def on_xla(function, *args):
    with jax.enable_x64(True):
        return [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*args))]


def assert_close(got, want):
    got = got if isinstance(got, tuple | list) else [got]
    assert len(got) == len(want)
    for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        where = f"result {at}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, where)
        else:
            tolerance = TOLERANCES[theirs.real.dtype.itemsize]
            wide = np.result_type(theirs.dtype, np.float64)
            np.testing.assert_allclose(
                ours.astype(wide), theirs.astype(wide), tolerance, tolerance, err_msg=where
            )


def check(function, *args, backend="reference"):
    """Import the function, and compare it with XLA. Returns the compiled import."""
    fast = nf.jit(nf.from_stablehlo(lowered(function, *args)), backend=backend, strict=True)
    assert_close(fast(*args), on_xla(function, *args))
    return fast
