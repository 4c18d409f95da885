"""Time training steps that are written in JAX with optax: imported, on XLA, and on IREE.

    python benchmarks/imported.py --models mlp,cnn --engines numfuse,jax

JAX lowers each step (the loss, its gradient and an Adam update, in float32) to StableHLO, and all
three engines compile that. XLA may reuse the weights' memory. Each engine runs in a process of its
own, and its first losses must be numfuse's. A ratio is the best peer's time over numfuse's.
"""

import argparse
import importlib.util
import itertools
import json

import jax
import numpy as np
import optax
from engines import compiled_by_iree, on_iree
from race import print_table, ratio, some_of
from timing import in_new_process, seconds_per_call, timed

import numfuse as nf

CHECKED_STEPS = 5
LOSS_TOLERANCE = 2e-3
CLASSES = 10


def mlp(weights, x):
    for weight in weights[:-1]:
        x = jax.nn.relu(x @ weight)
    return x @ weights[-1]


def cnn(weights, x):
    for kernel in weights[:-1]:
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)
        x = jax.lax.reduce_window(jax.nn.relu(x), -np.inf, jax.lax.max, window, window, "VALID")
    return x.reshape(len(x), -1) @ weights[-1]


def transformer(weights, x):
    project, merge, widen, narrow, classify = weights
    heads = (jax.nn.standardize(x) @ project).reshape(*x.shape[:2], 3, 4, -1)
    attended = jax.nn.dot_product_attention(*jax.numpy.unstack(heads, axis=2), is_causal=True)
    x += attended.reshape(x.shape) @ merge
    x += jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow
    return x.mean(1) @ classify


# The model, the shape of one input, and those of the weights.
MODELS = {
    "mlp": (mlp, (784,), [(784, 256), (256, 256), (256, CLASSES)]),
    "cnn": (cnn, (28, 28, 1), [(3, 3, 1, 16), (3, 3, 16, 32), (7 * 7 * 32, CLASSES)]),
    "transformer": (
        transformer,
        (32, 128),
        [(128, 384), (128, 128), (128, 512), (512, 128), (128, CLASSES)],
    ),
}


def training(name, batch):
    """A step from `(state, inputs, labels)` to `(state, loss)`, and its first arguments."""
    (model, item, shapes), optimiser, rng = MODELS[name], optax.adam(1e-3), np.random.default_rng(0)

    def mean_loss(weights, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(weights, x), labels).mean()

    def step(state, x, labels):
        weights, moments = state
        loss, gradient = jax.value_and_grad(mean_loss)(weights, x, labels)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    weights = [np.float32(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)) for shape in shapes]
    data = rng.standard_normal((batch, *item), np.float32), rng.integers(0, CLASSES, batch, "i4")
    return step, (jax.tree.map(np.array, (weights, optimiser.init(weights))), *data)


def with_jax(step, arguments):
    fast, (state, *data) = jax.jit(step, donate_argnums=0), jax.tree.map(jax.numpy.array, arguments)
    while True:
        state, loss = jax.block_until_ready(fast(state, *data))
        yield float(loss)


def from_text(compile, put, step, arguments):
    fast = compile(jax.jit(step).lower(*arguments).as_text())
    *state, x, labels = map(put, jax.tree.leaves(arguments))
    while True:
        *state, loss = fast(*state, x, labels)
        yield float(np.asarray(loss))


ENGINES = {
    "numfuse": lambda *given: from_text(nf.from_stablehlo, np.asarray, *given),
    "jax": with_jax,
    "iree": lambda *given: from_text(compiled_by_iree, on_iree, *given),
}


def measure(engine, name, batch, seconds):
    """An engine is a generator that takes a step for each loss that it yields."""
    steps = ENGINES[engine](*training(name, batch))
    loss, first = timed(steps.__next__)
    losses = [loss, *itertools.islice(steps, CHECKED_STEPS - 1)]
    return {"first": first, "losses": losses, "time": seconds_per_call(steps.__next__, seconds)}


def compare(name, options):
    row, settings = {}, ("--models", name, "--batch", options.batch, "--seconds", options.seconds)
    for engine in options.engines:
        row[engine] = in_new_process(__file__, "--child", engine, *settings)
    if ours := row["numfuse"].get("losses"):
        for engine, result in row.items():
            if not np.allclose(result.get("losses", ours), ours, rtol=LOSS_TOLERANCE, atol=0):
                row[engine] = {"error": f"its losses are {result['losses']}, not {ours}"}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", **some_of(MODELS))
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--batch", type=int, default=128, help="inputs in a step (default: 128)")
    parser.add_argument("--seconds", type=float, default=2, help="for each timing (default: 2)")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, options.models[0], options.batch, options.seconds)))
        return 0

    if options.batch < 1 or not {"numfuse", "jax"} <= set(options.engines):
        parser.error("--batch must be at least 1, and --engines needs numfuse and jax")
    if "iree" in options.engines and not importlib.util.find_spec("iree"):
        parser.error("install the `iree` extra, or choose --engines")
    table = {name: compare(name, options) for name in options.models}
    print_table(table, options.engines, verbose=True)
    if any("error" in row[engine] for row in table.values() for engine in ("numfuse", "jax")):
        return 1
    lowest = min(map(ratio, table.values()))
    print(f"The first {CHECKED_STEPS} losses are XLA's. The lowest ratio is {lowest:.2f}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
