"""Matrix products of many shapes, against NumPy's OpenBLAS.

    python benchmarks/products.py --largest 512

Each side runs in a process of its own. A ratio is NumPy's time over numfuse's, call included.
"""

import argparse
import functools
import itertools
import json

import numpy as np
from timing import measured_apart, print_summary, seconds_per_call

import numfuse as nf

SQUARES = [(side,) * 3 for side in (8, 16, 32, 64, 100, 128, 256, 512, 1000, 2048)]
SKINNY = [
    (1, 2048, 2048), (2048, 2048, 1), (8, 2048, 2048), (2048, 2048, 8), (2048, 8, 2048),
    (32, 2048, 32), (64, 1024, 1024), (2048, 64, 64),
]  # fmt: skip


def multiply(a, b):
    return a @ b


def measure(side, largest, seconds):
    rng, times = np.random.default_rng(0), {}
    for dtype, shape in itertools.product(("float32", "float64"), SQUARES + SKINNY):
        if max(shape) <= largest:
            a, b = rng.random(shape[:2], dtype), rng.random(shape[1:], dtype)
            function = nf.jit(multiply, strict=True) if side == "numfuse" else multiply
            probe = rng.random(shape[2])  # Checks the product without waking OpenBLAS's threads.
            want = np.einsum("ij,j", a, np.einsum("ij,j", b, probe))
            np.testing.assert_allclose(np.einsum("ij,j", function(a, b), probe), want, rtol=1e-5)
            name = f"{dtype} {' x '.join(map(str, shape))}"
            times[name] = seconds_per_call(functools.partial(function, a, b), seconds)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--largest", type=int, default=2048, help="side (default: 2048)")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: 0.3)")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, options.largest, options.seconds)))
        return

    arguments = "--largest", max(8, options.largest), "--seconds", options.seconds
    plain, fast = (measured_apart(__file__, "--child", s, *arguments) for s in ("numpy", "numfuse"))
    print(f"{'rows x depth x columns':28}{'NumPy, us':>12}{'numfuse, us':>12}  ratio")
    for name, time in fast.items():
        print(f"{name:28}{plain[name] * 1e6:12.2f}{time * 1e6:12.2f}{plain[name] / time:7.2f}")
    for dtype in ("float32", "float64"):
        print_summary(dtype, [plain[name] / fast[name] for name in fast if dtype in name])


if __name__ == "__main__":
    main()
