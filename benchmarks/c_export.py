"""The size and speed of the exported MLP of examples/mnist.py, against the JIT on one thread.

    python benchmarks/c_export.py --batches 1,64

Both have the same CPU level. A ratio is the export's time over the JIT's, so lower is better. The
export is a shared library, which needs `cc`, and its time includes a call through ctypes.
"""

import argparse
import ctypes
import functools
import json
import runpy
import statistics
import tempfile
from pathlib import Path

import numpy as np
from timing import measured_apart, print_summary, seconds_per_call

import numfuse as nf
from numfuse.backends.c.platforms import CPUS, family, find_target
from numfuse.backends.cpu.backend import CPU
from numfuse.backends.llvm.target import host

_ROUNDS = 3


def measure(cpu, batch, is_dynamic, seconds):
    mnist = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py"))
    model = mnist["mlp"](nf.random.key(1))

    def predict(images):
        return model(images)

    images = np.random.default_rng(0).random((batch, 28, 28, 1), np.float32)
    axes = {"images": {0: "batch"}} if is_dynamic else None
    fast = nf.jit(predict, backend=CPU(find_target(None, cpu)), dynamic_axes=axes)
    with tempfile.TemporaryDirectory() as folder:
        _, code, file = fast.lower(images).export_c(folder, "predict", cpu=cpu, library="shared")
        size = code.stat().st_size - sum(weight.nbytes for weight in nf.tree.leaves(model))
        library = ctypes.CDLL(str(file))
    sizes = [ctypes.c_int64(batch)] * is_dynamic
    library.predict_workspace_bytes.restype = ctypes.c_size_t
    workspace = np.empty(library.predict_workspace_bytes(*sizes), np.uint8)
    logits = np.empty((batch, 10), np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (images, logits, workspace))
    calls = [functools.partial(fast, images), functools.partial(library.predict, *sizes, *pointers)]
    if calls[1]():
        raise SystemExit("the export failed")
    np.testing.assert_allclose(logits, predict(images), rtol=1e-4, atol=1e-4)
    rounds = [[seconds_per_call(call, seconds) for call in calls] for _ in range(_ROUNDS)]
    return {"bytes": size, "times": list(map(statistics.median, zip(*rounds, strict=True)))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    levels = [
        name
        for name, level in CPUS[family(host())].items()
        if all(host().has(feature[1:]) for feature in level.features.split(","))
    ]
    parser.add_argument("--cpus", default=",".join(levels), help="default: %(default)s")
    parser.add_argument("--batches", default="1,16,256", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing (default: 0.2)")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*json.loads(options.child), options.seconds)))
        return

    print(f"{'':28}{'less weights, KB':>18}{'JIT, us':>12}{'export, us':>12}  ratio")
    ratios = []
    for cpu in options.cpus.split(","):
        for batch in map(int, options.batches.split(",")):
            for is_dynamic in (False, True):
                arguments = (
                    "--child",
                    json.dumps([cpu, batch, is_dynamic]),
                    "--seconds",
                    options.seconds,
                )
                found = measured_apart(__file__, *arguments, NUMFUSE_NUM_THREADS="1")
                jit, export = (time * 1e6 for time in found["times"])
                ratios.append(export / jit)
                size = found["bytes"] / 1000
                name = f"{cpu}, {'dynamic' if is_dynamic else 'static'} {batch}"
                print(f"{name:28}{size:18.1f}{jit:12.1f}{export:12.1f}{ratios[-1]:7.2f}")
    print_summary("export over JIT", ratios)


if __name__ == "__main__":
    main()
