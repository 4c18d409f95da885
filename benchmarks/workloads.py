"""Ordinary NumPy programs, with the ports that peers need to run them.

Each workload builds a `Workload`. `fn` is what numfuse compiles, unchanged.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Workload:
    kind: str  # fusion, matrix, training, loops or call
    fn: Callable
    args: tuple
    grad: bool = False  # time value_and_grad of fn for its first argument
    for_jax: Callable | None = None  # builds fn rewritten with JAX's loops


_rng = np.random.default_rng(0)


def seeded(build, seed):
    """A workload whose inputs depend on `seed` alone, so that every process gets the same."""
    _rng.bit_generator.state = np.random.PCG64(seed).state
    return build()


def normal(*shape, dtype=np.float32, scale=1.0):
    return (_rng.standard_normal(shape) * scale).astype(dtype)


def uniform(low, high, *shape):
    return _rng.uniform(low, high, shape)


def _softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def _layer_norm(x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt(variance + 1e-5) + bias


def _gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _attention(q, k, v):
    return _softmax(q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1])) @ v


def _mlp(layers, x):
    for w, b in layers[:-1]:
        x = np.maximum(x @ w + b, 0)
    w, b = layers[-1]
    return x @ w + b


def _layers(*sizes):
    pairs = itertools.pairwise(sizes)
    return [(normal(m, n, scale=m**-0.5), normal(n, scale=0.1)) for m, n in pairs]


def _block(p, x):
    length, width = x.shape
    qkv = _layer_norm(x, p["g1"], p["b1"]) @ p["qkv"]
    q, k, v = qkv.reshape(length, 3, width // 64, 64).transpose(1, 2, 0, 3)
    x = x + _attention(q, k, v).transpose(1, 0, 2).reshape(length, width) @ p["out"]
    return x + _gelu(_layer_norm(x, p["g2"], p["b2"]) @ p["up"]) @ p["down"]


def _block_weights(width):
    s = width**-0.5
    p = {name: normal(width) for name in ("g1", "b1", "g2", "b2")}
    p["qkv"] = normal(width, 3 * width, scale=s)
    p["out"] = normal(width, width, scale=s)
    p["up"] = normal(width, 4 * width, scale=s)
    p["down"] = normal(4 * width, width, scale=s / 2)
    return p


def softmax():
    return Workload("fusion", _softmax, (normal(2048, 1000),))


def layer_norm():
    def f(x, residual, gain, bias):
        return _layer_norm(x + residual, gain, bias)

    args = (normal(2048, 768), normal(2048, 768), normal(768), normal(768))
    return Workload("fusion", f, args)


def bias_gelu():
    def f(x, bias):
        return _gelu(x + bias)

    return Workload("fusion", f, (normal(512, 3072), normal(3072)))


def haversine():
    def f(lat1, lon1, lat2, lon2):
        a = np.sin((lat2 - lat1) / 2) ** 2
        a = a + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
        return 2 * 6371.0 * np.arcsin(np.sqrt(a))

    return Workload("fusion", f, tuple(uniform(-h, h, 500_000) for h in (1.5, 3.1, 1.4, 3.0)))


def nbody():
    def f(position, mass):
        d = position[None, :, :] - position[:, None, :]
        r2 = (d * d).sum(axis=-1) + 0.01
        return (d * (mass / (r2 * np.sqrt(r2)))[:, :, None]).sum(axis=1)

    return Workload("fusion", f, (normal(1000, 3, dtype=np.float64), uniform(1, 2, 1000)))


def nearest_centre():
    def f(points, centres):
        distance = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
        return distance.min(axis=1), distance.argmin(axis=1)

    return Workload("fusion", f, (normal(20_000, 16), normal(32, 16)))


def matmul():
    def f(a, b):
        return a @ b

    return Workload("matrix", f, (normal(1024, 1024), normal(1024, 1024)))


def mlp():
    return Workload("matrix", _mlp, (_layers(784, 512, 512, 10), normal(128, 784)))


def attention():
    return Workload("matrix", _attention, tuple(normal(12, 512, 64) for _ in "qkv"))


def transformer_block():
    return Workload("matrix", _block, (_block_weights(768), normal(128, 768)))


def mlp_gradient():
    def loss(layers, x, onehot):
        return -(onehot * np.log(_softmax(_mlp(layers, x)))).sum(axis=-1).mean()

    onehot = np.eye(10, dtype=np.float32)[np.arange(128) % 10]
    args = (_layers(784, 512, 512, 10), normal(128, 784), onehot)
    return Workload("training", loss, args, grad=True)


def block_gradient():
    def loss(p, x):
        return (_block(p, x) ** 2).mean()

    return Workload("training", loss, (_block_weights(256), normal(256, 256)), grad=True)


def heat():
    def f(u, steps):
        for _ in range(steps):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
        return u

    def for_jax():
        from jax import lax

        def step(_, u):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

        return lambda u, steps: lax.fori_loop(0, steps, step, u)

    return Workload("loops", f, (uniform(0, 1, 400, 400), 100), for_jax=for_jax)


def conjugate_gradient():
    def f(a, b):
        x = np.zeros_like(b)
        r = b.copy()
        p = b.copy()
        rr = r @ r
        while rr > 1e-20:
            ap = a @ p
            alpha = rr / (p @ ap)
            x += alpha * p
            r -= alpha * ap
            previous, rr = rr, r @ r
            p = r + rr / previous * p
        return x

    def for_jax():
        from jax import lax

        def solve(a, b):
            def step(state):
                x, r, p, rr = state
                ap = a @ p
                alpha = rr / (p @ ap)
                r = r - alpha * ap
                return x + alpha * p, r, r + (r @ r) / rr * p, r @ r

            return lax.while_loop(lambda s: s[3] > 1e-20, step, (0 * b, b, b, b @ b))[0]

        return solve

    m = normal(200, 200, dtype=np.float64)
    args = (m @ m.T + np.eye(200), uniform(0, 1, 200))
    return Workload("loops", f, args, for_jax=for_jax)


def oscillators():
    def f(x, v, steps):
        for _ in range(steps):
            v = v - 0.001 * (np.sin(x) + 0.1 * (x - x.mean()))
            x = x + 0.001 * v
        return x, v

    def for_jax():
        import jax.numpy as jnp
        from jax import lax

        def step(_, state):
            x, v = state
            v = v - 0.001 * (jnp.sin(x) + 0.1 * (x - x.mean()))
            return x + 0.001 * v, v

        return lambda x, v, steps: lax.fori_loop(0, steps, step, (x, v))

    args = (uniform(-1, 1, 32), uniform(-2, 2, 32), 5000)
    return Workload("loops", f, args, for_jax=for_jax)


def cholesky_by_columns():
    def f(a):
        n = a.shape[0]
        low = np.zeros_like(a)
        for j in range(n):
            low[j, j] = np.sqrt(a[j, j] - low[j, :j] @ low[j, :j])
            for i in range(j + 1, n):
                low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        return low

    m = normal(200, 200, dtype=np.float64)
    return Workload("loops", f, (m @ m.T + 200 * np.eye(200),))


def edit_distance():
    def f(a, b):
        d = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
        d[:, 0] = np.arange(len(a) + 1)
        d[0, :] = np.arange(len(b) + 1)
        for i in range(1, len(a) + 1):
            for j in range(1, len(b) + 1):
                if a[i - 1] == b[j - 1]:
                    d[i, j] = d[i - 1, j - 1]
                else:
                    d[i, j] = 1 + min(d[i - 1, j], d[i, j - 1], d[i - 1, j - 1])
        return d[-1, -1]

    args = (uniform(0, 4, 400).astype(np.int64), uniform(0, 4, 400).astype(np.int64))
    return Workload("loops", f, args)


def tiny_call():
    def f(x, y):
        return 2 * x + y

    return Workload("call", f, (normal(8), normal(8)))


WORKLOADS = [
    softmax, layer_norm, bias_gelu, haversine, nbody, nearest_centre,
    matmul, mlp, attention, transformer_block,
    mlp_gradient, block_gradient,
    heat, conjugate_gradient, oscillators, cholesky_by_columns, edit_distance,
    tiny_call,
]  # fmt: skip
