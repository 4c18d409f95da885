"""numfuse on plain NumPy, against the hand-tuned Numba ports of expert_pairs.py.

    python benchmarks/experts.py --fast-math --sizes medium --through jit

A ratio is the port's time over numfuse's, so higher is better. Both answers are checked against
NumPy's. `vmap` maps the first argument over a batch of four, and the port is called four times.
`c` is the export for this processor with as many threads as the JIT has, called through ctypes.
"""

import argparse
import ctypes
import functools
import itertools
import json
import statistics
import tempfile
from pathlib import Path

import numba
import numpy as np
import optree
from expert_pairs import PAIRS
from race import some_of
from timing import print_summary, seconds_per_call

import numfuse as nf

SIZES = {"small": 1, "medium": 30, "large": 500}
_BATCH = 4


def through_jit(pair, arguments, fast_math):
    """Returns numfuse's call, and how many of the port's calls it stands for."""
    return functools.partial(nf.jit(pair.plain, strict=True, fast_math=fast_math), *arguments), 1


def through_vmap(pair, arguments, fast_math):
    first, *rest = arguments
    mapped = nf.vmap(pair.plain, in_axes=(0, *[None] * len(rest)))
    fast, batch = nf.jit(mapped, strict=True, fast_math=fast_math), np.stack([first] * _BATCH)
    return functools.partial(fast, batch, *rest), _BATCH


def _in_c(value):
    if isinstance(value, np.ndarray):
        return value.ctypes.data_as(ctypes.c_void_p)
    return (ctypes.c_int64 if isinstance(value, int) else ctypes.c_double)(value)


def through_c(pair, arguments, fast_math):
    lowered = nf.jit(pair.plain, fast_math=fast_math).lower(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        options = {"cpu": "native", "threads": numba.get_num_threads(), "library": "shared"}
        library = ctypes.CDLL(str(lowered.export_c(folder, "job", **options)[-1]))
    library.job_workspace_bytes.restype = ctypes.c_size_t
    workspace = np.empty(library.job_workspace_bytes(), np.uint8)
    results = [np.zeros(a.shape, a.dtype) for a in optree.tree_leaves(pair.plain(*arguments))]
    parameters = list(map(_in_c, (*arguments, *results, workspace)))

    def call():
        if library.job(*parameters):
            raise SystemExit("the export failed")
        return results

    return call, 1


INTERFACES = {"jit": through_jit, "vmap": through_vmap, "c": through_c}


def check(name, got, want, real):
    limit = 1e-8 if real == "float64" else 5e-3
    for a, b in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        if not np.linalg.norm(a - b) <= limit * np.linalg.norm(np.broadcast_to(b, a.shape)):
            raise SystemExit(f"{name} gave a wrong answer")


def measure(name, size, real, options):
    """The port's seconds, and the ratio through each interface."""
    pair = PAIRS[name]
    arguments = pair.inputs(SIZES[size], np.dtype(real).type)
    # NumPy's own sums down a million float32 rows are too rough to check against.
    want = pair.plain(
        *(x.astype(float) if getattr(x, "dtype", "") == real else x for x in arguments)
    )
    port = functools.partial(pair.port, *arguments)
    check(f"the port of {name}", port(), want, real)
    expert, ratios = seconds_per_call(port, options.seconds), {}
    for interface in options.through:
        call, count = INTERFACES[interface](pair, arguments, options.fast_math)
        check(f"{name} through {interface}", call(), want, real)
        ratios[interface] = count * expert / seconds_per_call(call, options.seconds)
    return expert, ratios


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", **some_of(PAIRS))
    parser.add_argument("--sizes", **some_of(SIZES))
    parser.add_argument("--dtypes", **some_of(("float32", "float64")))
    parser.add_argument("--through", **some_of(INTERFACES))
    parser.add_argument("--fast-math", action="store_true", help="for numfuse, as the ports have")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each timing (default: 0.1)")
    parser.add_argument("--json", type=Path, help="also write each mean here, for chart.py")
    options = parser.parse_args()

    print(f"{'':32}{'port, ms':>10}", *(f"{interface:>7}" for interface in options.through))
    groups = {key: [] for key in (*options.through, *options.sizes, *options.dtypes, "all")}
    by_name = {name: [] for name in options.only}
    for name, size, real in itertools.product(options.only, options.sizes, options.dtypes):
        expert, ratios = measure(name, size, real, options)
        cells = (f"{ratio:7.2f}" for ratio in ratios.values())
        print(f"{name:16}{size:8}{real:8}{expert * 1e3:10.3g}", *cells, flush=True)
        by_name[name] += ratios.values()
        for interface, ratio in ratios.items():
            for key in (interface, size, real, "all"):
                groups[key].append(ratio)
    for key, ratios in groups.items():
        print_summary(key, ratios)
    if options.json:
        means = {
            name: {"kind": "against hand ports", "ratio": statistics.geometric_mean(ratios)}
            for name, ratios in by_name.items()
        }
        options.json.write_text(json.dumps(means, indent=1) + "\n")


if __name__ == "__main__":
    main()
