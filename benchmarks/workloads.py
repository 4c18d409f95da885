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
    kind: str  # fusion, matrix, training, loops, kernels (loops over elements) or call
    fn: Callable
    args: tuple
    grad: bool = False  # time value_and_grad of fn for its first argument
    for_jax: Callable | None = None  # builds fn rewritten with JAX's loops

    @property
    def has_loops(self):
        return self.kind in ("loops", "kernels")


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


def _normal_cdf(x):
    """Abramowitz and Stegun's formula 26.2.17."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    series = t * (0.31938153 + t * (-0.356563782 + t * series))
    tail = np.exp(-x * x / 2) / math.sqrt(2 * math.pi) * series
    return np.where(x > 0, 1 - tail, tail)


def _next_wave(u, previous):
    around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    around = around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
    return 1.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * around - previous[1:-1, 1:-1, 1:-1]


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


def black_scholes():
    def f(spot, strike, years, rate, volatility):
        spread = volatility * np.sqrt(years)
        d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
        discounted = strike * np.exp(-rate * years)
        call = spot * _normal_cdf(d1) - discounted * _normal_cdf(d1 - spread)
        return call, call - spot + discounted

    n = 500_000
    args = (uniform(50, 150, n), uniform(50, 150, n), uniform(0.1, 3, n), 0.03, 0.25)
    return Workload("fusion", f, args)


def column_statistics():
    def f(x):
        mean = x.sum(axis=0) / len(x)
        deviation = np.sqrt(((x - mean) ** 2).sum(axis=0) / len(x))
        z = (x - mean) / deviation
        return mean, deviation, (z**3).sum(axis=0) / len(x), (np.abs(z) > 2).sum(axis=0)

    return Workload("fusion", f, (normal(20_000, 100, dtype=np.float64),))


def pairwise_distances():
    def f(a, b):
        return np.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1))

    return Workload("fusion", f, (uniform(0, 1, 1500, 3), uniform(0, 1, 1000, 3)))


def convolution():
    def f(image, weights):
        rows, columns = image.shape[0] - 4, image.shape[1] - 4
        out = np.zeros((rows, columns), dtype=image.dtype)
        for i in range(5):
            for j in range(5):
                out += weights[i, j] * image[i : i + rows, j : j + columns]
        return out

    return Workload("fusion", f, (normal(1000, 1000), normal(5, 5)))


def drawdown():
    def f(returns):
        wealth = np.exp(np.cumsum(returns, axis=1))
        return (1 - wealth / np.maximum.accumulate(wealth, axis=1)).max(axis=1)

    return Workload("fusion", f, (normal(2000, 500, dtype=np.float64, scale=0.01),))


def batched_small_matrices():
    def f(transition, covariance, noise):
        return transition @ covariance @ transition.transpose(0, 2, 1) + noise

    args = (uniform(-1, 1, 20_000, 4, 4), uniform(0, 1, 20_000, 4, 4), uniform(0, 1, 4, 4))
    return Workload("matrix", f, args)


def product_chain():
    def f(a, sketch):
        basis = a @ (a.T @ (a @ sketch))
        return basis.T @ a

    return Workload("matrix", f, (uniform(-1, 1, 1500, 600), uniform(-1, 1, 600, 100)))


def wave_3d():
    def f(u, previous, steps):
        for _ in range(steps):
            previous[1:-1, 1:-1, 1:-1] = _next_wave(u, previous)
            u, previous = previous, u
        return u

    def for_jax():
        from jax import lax

        def step(_, state):
            u, previous = state
            return previous.at[1:-1, 1:-1, 1:-1].set(_next_wave(u, previous)), u

        return lambda u, previous, steps: lax.fori_loop(0, steps, step, (u, previous))[0]

    args = (uniform(0, 1, 80, 80, 80), uniform(0, 1, 80, 80, 80), 20)
    return Workload("loops", f, args, for_jax=for_jax)


def sparse_rows():
    def f(starts, columns, values, x):
        y = np.zeros(len(starts) - 1)
        for row in range(len(y)):
            for k in range(starts[row], starts[row + 1]):
                y[row] += values[k] * x[columns[k]]
        return y

    n = 20_000
    starts = np.concatenate([[0], np.sort(_rng.integers(0, 16 * n, n - 1)), [16 * n]])
    args = (starts, _rng.integers(0, n, 16 * n), uniform(-1, 1, 16 * n), uniform(-1, 1, n))
    return Workload("loops", f, args)


def knapsack():
    def f(weights, values, capacity):
        best = np.zeros(capacity + 1)
        for item in range(len(weights)):
            w = weights[item]
            best[w:] = np.maximum(best[w:], best[:-w] + values[item])
        return best[-1]

    return Workload("loops", f, (_rng.integers(1, 200, 500), uniform(1, 100, 500), 10_000))


def iir_filter():
    def f(x, a, b):
        y = np.zeros_like(x)
        for t in range(2, len(x)):
            y[t] = b[0] * x[t] + b[1] * x[t - 1] + b[2] * x[t - 2]
            y[t] -= a[0] * y[t - 1] + a[1] * y[t - 2]
        return y

    def for_jax():
        import jax.numpy as jnp
        from jax import lax

        def run(x, a, b):
            def step(last, driven):
                y = driven - (a[0] * last[0] + a[1] * last[1])
                return (y, last[0]), y

            driven, rest = b[0] * x[2:] + b[1] * x[1:-1] + b[2] * x[:-2], jnp.zeros_like(x[:2])
            return jnp.concatenate([rest, lax.scan(step, tuple(rest), driven)[1]])

        return run

    args = (uniform(-1, 1, 20_000, 16), np.array([-1.1, 0.4]), np.array([0.07, 0.13, 0.07]))
    return Workload("loops", f, args, for_jax=for_jax)


def mandelbrot():
    def f(c, limit):
        counts = np.zeros(c.shape, dtype=np.int64)
        for i in range(c.shape[0]):
            for j in range(c.shape[1]):
                z, n = 0j, 0
                while n < limit and z.real * z.real + z.imag * z.imag <= 4:
                    z = z * z + c[i, j]
                    n += 1
                counts[i, j] = n
        return counts

    def for_jax():
        import jax.numpy as jnp
        from jax import lax

        def run(c, limit):
            def step(_, state):
                z, counts = state
                is_near = z.real * z.real + z.imag * z.imag <= 4
                return jnp.where(is_near, z * z + c, z), counts + is_near

            start = jnp.zeros_like(c), jnp.zeros(c.shape, np.int64)
            return lax.fori_loop(0, limit, step, start)[1]

        return run

    c = np.linspace(-2, 0.6, 200) + 1j * np.linspace(-1.2, 1.2, 150)[:, None] + uniform(0, 0.01, 1)
    return Workload("loops", f, (c, 60), for_jax=for_jax)


def deposit_charge():
    def f(position, charge, cells):
        density = np.zeros(cells + 1)
        for k in range(len(position)):
            x = position[k] * cells
            cell = int(x)
            density[cell] += charge[k] * (cell + 1 - x)
            density[cell + 1] += charge[k] * (x - cell)
        return density

    return Workload("loops", f, (uniform(0, 1, 200_000), uniform(1, 2, 200_000), 1024))


def gauss_seidel():
    def f(start, source, sweeps):
        u = start.copy()
        for _ in range(sweeps):
            for i in range(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                    u[i, j] = 0.25 * (around - source[i, j])
        return u

    return Workload("kernels", f, (uniform(0, 1, 200, 200), uniform(0, 1, 200, 200), 10))


def sweeps_by_rows():
    def f(start, sweeps):
        u = start.copy()
        for _ in range(sweeps):
            for i in range(1, len(u) - 1):
                u[i, 1:-1] += u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:]
                for j in range(1, u.shape[1] - 1):
                    u[i, j] += u[i, j - 1]
                    u[i, j] /= 5.0
        return u

    return Workload("kernels", f, (uniform(0, 1, 100, 100), 15))


def lu_by_dots():
    def f(matrix):
        a = matrix.copy()
        for i in range(len(a)):
            for j in range(i):
                a[i, j] -= np.dot(a[i, :j], a[:j, j])
                a[i, j] /= a[j, j]
            for j in range(i, len(a)):
                a[i, j] -= np.dot(a[i, :i], a[:i, j])
        return a

    return Workload("kernels", f, (uniform(-1, 1, 100, 100) + 100 * np.eye(100),))


def cholesky_by_rows():
    def f(matrix):
        a = matrix.copy()
        for i in range(len(a)):
            for j in range(i):
                a[i, j] -= np.dot(a[i, :j], a[j, :j])
                a[i, j] /= a[j, j]
            a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))
        return a

    return Workload("kernels", f, (uniform(-1, 1, 100, 100) + 100 * np.eye(100),))


def smoothing_1d():
    def f(start, steps):
        u, v = start.copy(), start.copy()
        for _ in range(steps):
            v[1:-1] = 0.33333 * (u[:-2] + u[1:-1] + u[2:])
            u[1:-1] = 0.33333 * (v[:-2] + v[1:-1] + v[2:])
        return u

    return Workload("kernels", f, (uniform(0, 1, 3000), 500))


def base_pairs():
    def f(bases):
        n = len(bases)
        best = np.zeros((n, n), np.int32)
        for i in range(n - 2, -1, -1):
            for j in range(i + 1, n):
                best[i, j] = max(best[i, j - 1], best[i + 1, j])
                if i < j - 1:
                    bond = 1 if bases[i] + bases[j] == 3 else 0
                    best[i, j] = max(best[i, j], best[i + 1, j - 1] + bond)
                for k in range(i + 1, j):
                    best[i, j] = max(best[i, j], best[i, k] + best[k + 1, j])
        return best

    return Workload("kernels", f, (_rng.integers(0, 4, 70, np.int32),))


def coin_change():
    def f(coins, total):
        fewest = np.full(total + 1, total + 1)
        fewest[0] = 0
        for amount in range(1, total + 1):
            for coin in coins:
                if coin <= amount:
                    fewest[amount] = min(fewest[amount], fewest[amount - coin] + 1)
        return fewest

    return Workload("kernels", f, (_rng.integers(1, 100, 12), 5000))


def shortest_paths():
    def f(lengths):
        d = lengths.copy()
        for k in range(len(d)):
            for i in range(len(d)):
                for j in range(len(d)):
                    if d[i, k] + d[k, j] < d[i, j]:
                        d[i, j] = d[i, k] + d[k, j]
        return d

    return Workload("kernels", f, (_rng.integers(1, 100, (80, 80), np.int32),))


def tiny_call():
    def f(x, y):
        return 2 * x + y

    return Workload("call", f, (normal(8), normal(8)))


def deep_transformer(depth, length=256, width=256):
    """This and the next two are for measuring memory and compile time."""

    def loss(blocks, x):
        for p in blocks:
            x = _block(p, x)
        return (x**2).mean()

    args = ([_block_weights(width) for _ in range(depth)], normal(length, width))
    return Workload("training", loss, args, grad=True)


def distinct_layers(depth):
    def loss(layers, x):
        return (_mlp(layers, x) ** 2).mean()

    args = (_layers(*range(64, 65 + depth)), normal(32, 64))
    return Workload("training", loss, args, grad=True)


def gpt2_forward():
    def f(p, blocks, tokens):
        x = p["tokens"][tokens] + p["positions"][: len(tokens)]
        is_visible = np.arange(len(x)) <= np.arange(len(x))[:, None]
        for b in blocks:
            qkv = _layer_norm(x, b["g1"], b["b1"]) @ b["qkv"] + b["qkv_bias"]
            q, k, v = qkv.reshape(len(x), 3, 12, 64).transpose(1, 2, 0, 3)
            mixed = _softmax(np.where(is_visible, q @ k.transpose(0, 2, 1) / 8, -np.inf)) @ v
            x = x + mixed.transpose(1, 0, 2).reshape(x.shape) @ b["out"] + b["out_bias"]
            hidden = _gelu(_layer_norm(x, b["g2"], b["b2"]) @ b["up"] + b["up_bias"])
            x = x + hidden @ b["down"] + b["down_bias"]
        return _layer_norm(x, p["gain"], p["bias"]) @ p["tokens"].T

    blocks = [_block_weights(768) for _ in range(12)]
    for b in blocks:
        b |= {f"{name}_bias": normal(b[name].shape[1]) for name in ("qkv", "out", "up", "down")}
    p = {"tokens": normal(50257, 768), "positions": normal(1024, 768)}
    p |= {"gain": normal(768), "bias": normal(768)}
    return Workload("matrix", f, (p, blocks, _rng.integers(0, 50257, 128)))


WORKLOADS = [
    softmax, layer_norm, bias_gelu, haversine, nbody, nearest_centre,
    black_scholes, column_statistics, pairwise_distances, convolution, drawdown,
    matmul, mlp, attention, transformer_block, batched_small_matrices, product_chain,
    mlp_gradient, block_gradient,
    heat, conjugate_gradient, oscillators, cholesky_by_columns, edit_distance,
    wave_3d, sparse_rows, knapsack, iir_filter, mandelbrot, deposit_charge,
    gauss_seidel, sweeps_by_rows, lu_by_dots, cholesky_by_rows, smoothing_1d, base_pairs,
    coin_change, shortest_paths,
    tiny_call,
]  # fmt: skip
