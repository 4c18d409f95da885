"""The size and speed of the exported MLP of examples/mnist.py, against the JIT on one thread.

    python benchmarks/c_export.py --batches 1,64

Both have the same CPU level. A ratio is the export's time over the JIT's, so lower is better. The
two take turns every few milliseconds, so that a machine whose speed drifts slows both alike, and
the ratio is the median over those rounds. Times are this thread's CPU time. The export is a shared
library, which needs `cc`, and its time includes a call through ctypes.
"""

import argparse
import ctypes
import functools
import os
import runpy
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from timing import print_summary

import numfuse as nf
from numfuse.backends.c.platforms import CPUS, family, find_target
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.cpu.backend import CPU

_TURN_SECONDS = 0.002
_FEWEST_ROUNDS = 10
_RANDOM = np.random.default_rng(0)


def perturbed_mlp():
    """A new model's biases are all zero, and an export would not have to store them."""
    mnist = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py"))
    model = mnist["mlp"](nf.random.key(1))
    for weight in nf.tree.leaves(model):
        weight += _RANDOM.normal(0, 0.01, weight.shape)
    return model


def in_turns(calls, seconds):
    """Seconds per call, with a row for each round. A turn starts with a call to warm the caches."""
    timers = [timeit.Timer(call, call, time.thread_time) for call in calls]
    count = max(1, int(_TURN_SECONDS / timers[0].timeit(1)))
    rounds, deadline = [], time.thread_time() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.thread_time() < deadline:
        rounds.append([timer.timeit(count) / count for timer in timers])
    return np.array(rounds)


def measure(model, cpu, batches, is_dynamic, seconds):
    """For each batch size: the bytes of one export, less its weights, and its rounds."""

    def predict(images):
        return model(images)

    axes = {"images": {0: "batch"}} if is_dynamic else None
    fast = nf.jit(predict, backend=CPU(find_target(None, cpu)), dynamic_axes=axes)
    lowered = fast.lower(nf.ArraySpec((batches[0], 28, 28, 1), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        _, code, file = lowered.export_c(folder, "predict", cpu=cpu, library="shared")
        size = code.stat().st_size - sum(weight.nbytes for weight in nf.tree.leaves(model))
        library = ctypes.CDLL(str(file))
    library.predict_workspace_bytes.restype = ctypes.c_size_t
    for batch in batches:
        images = _RANDOM.random((batch, 28, 28, 1), np.float32)
        sizes = [ctypes.c_int64(batch)] * is_dynamic
        workspace = np.empty(library.predict_workspace_bytes(*sizes), np.uint8)
        logits = np.empty((batch, 10), np.float32)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (images, logits, workspace))
        exported = functools.partial(library.predict, *sizes, *pointers)
        if exported():
            raise SystemExit("the export failed")
        np.testing.assert_allclose(logits, predict(images), rtol=1e-4, atol=1e-4)
        yield batch, size, in_turns([functools.partial(fast, images), exported], seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    levels = [
        name
        for name, level in CPUS[family(host())].items()
        if all(host().has(feature[1:]) for feature in level.features.split(","))
    ]
    parser.add_argument("--cpus", default=",".join(levels), help="default: %(default)s")
    parser.add_argument("--batches", default="1,16,256", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=1, help="for each row (default: 1)")
    options = parser.parse_args()
    os.environ["NUMFUSE_NUM_THREADS"] = "1"
    model, batches = perturbed_mlp(), list(map(int, options.batches.split(",")))
    exports = [*(([batch], False) for batch in batches), (batches, True)]

    print(f"{'':28}{'less weights, KB':>18}{'JIT, us':>12}{'export, us':>12}  ratio  quartiles")
    ratios = []
    for cpu in options.cpus.split(","):
        for served, is_dynamic in exports:
            for batch, size, rounds in measure(model, cpu, served, is_dynamic, options.seconds):
                jit, export = np.median(rounds, axis=0) * 1e6
                low, ratio, high = np.percentile(rounds[:, 1] / rounds[:, 0], [25, 50, 75])
                ratios.append(ratio)
                name = f"{cpu}, {'dynamic' if is_dynamic else 'static'} {batch}"
                figures = f"{size / 1000:18.1f}{jit:12.1f}{export:12.1f}{ratio:7.2f}"
                print(f"{name:28}{figures}  {low:.2f}-{high:.2f}", flush=True)
    print_summary("export over JIT", ratios)


if __name__ == "__main__":
    main()
