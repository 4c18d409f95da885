"""A transformer block whose heads and hidden units are split across ranks.

    python examples/sharded_transformer.py --ranks 2
    mpiexec -n 2 python examples/sharded_transformer.py --engine mpi

`block` is plain NumPy. Splitting its weights as `SPECS` says is all that tensor parallelism takes:
attention and the MLP then need one all-reduce each.
"""

import argparse

import numpy as np
import ranks

import numfuse as nf

HEAD = 32
COLUMNS, ROWS = nf.P(None, "model"), nf.P("model")
SPECS = dict.fromkeys(["query", "key", "value", "up"], COLUMNS) | {"out": ROWS, "down": ROWS}


def normalised(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def attention(x: np.ndarray, weights: dict) -> np.ndarray:
    batch, length, _ = x.shape
    query, key, value = (
        (x @ weights[name]).reshape(batch, length, -1, HEAD).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = np.where(np.tri(length, dtype=bool), query @ key.mT / HEAD**0.5, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = shares / shares.sum(-1, keepdims=True) @ value
    return mixed.swapaxes(1, 2).reshape(x.shape) @ weights["out"]


def block(x: np.ndarray, weights: dict) -> np.ndarray:
    x = x + attention(normalised(x), weights)
    return x + np.maximum(normalised(x) @ weights["up"], 0) @ weights["down"]


def random_weights(random: np.random.Generator, width: int) -> dict:
    shapes = dict.fromkeys(SPECS, (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        name: random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for name, shape in shapes.items()
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--length", type=int, default=128, help="default: %(default)s")
    ranks.add_options(parser)
    options = parser.parse_args(arguments)
    if min(options.heads, options.length) < 1:
        parser.error("--heads and --length must be at least 1")
    mesh, backend, say = ranks.chosen(parser, options, "model")

    random, width = np.random.default_rng(0), options.heads * HEAD
    weights = random_weights(random, width)
    x = random.standard_normal((4, options.length, width), np.float32)
    fast, shards = nf.jit(block, backend=backend), mesh.shard(weights, SPECS)
    say(f"On {mesh}, the block sends\n{ranks.traffic(fast, x, shards)}")
    error = np.abs(fast(x, shards) - block(x, weights)).max()
    say(f"It differs from NumPy by {error:.1e} at most.")
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    raise SystemExit(main())
