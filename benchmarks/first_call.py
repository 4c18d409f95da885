"""The first call in a new process, with an empty and a full disk cache, against JAX's.

    python benchmarks/first_call.py --only softmax,gpt2

Imports are not timed. GPT-2 has its real shapes and random weights, and reads 128 tokens. A ratio
is numfuse's time over JAX's, so less is better.
"""

import argparse
import importlib
import json
import tempfile

from engines import ENGINES, converted
from race import BUILDS, some_of
from timing import measured_apart, print_summary, timed
from workloads import gpt2_forward

PROGRAMS = BUILDS | {"gpt2": gpt2_forward}
USUAL = """
    softmax layer_norm haversine black_scholes matmul mlp attention transformer_block mlp_gradient
    block_gradient heat conjugate_gradient gpt2
"""


def measure(engine, name):
    importlib.import_module(engine)
    work = PROGRAMS[name]()
    function, convert = ENGINES[engine](work)
    arguments = converted(convert, work.args)
    return {"first": timed(lambda: function(*arguments))[1]}


def first_call(engine, name, **settings):
    return measured_apart(__file__, "--child", engine, "--only", name, **settings)["first"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", **some_of(PROGRAMS) | {"default": USUAL.split()})
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, *options.only)))
        return

    print(f"{'ms':24}{'JAX':>8}{'uncached':>9}{'ratio':>7}{'cached':>9}{'ratio':>7}")
    ratios = {"uncached": [], "cached": []}
    for name in options.only:
        peer = first_call("jax", name)
        print(f"{name:24}{peer * 1e3:8.0f}", end="")
        with tempfile.TemporaryDirectory() as directory:
            for found in ratios.values():  # The first run fills the cache for the second.
                time = first_call("numfuse", name, NUMFUSE_CACHE="1", NUMFUSE_CACHE_DIR=directory)
                found.append(time / peer)
                print(f"{time * 1e3:9.0f}{found[-1]:7.2f}", end="")
        print(flush=True)
    for title, found in ratios.items():
        print_summary(title, found)


if __name__ == "__main__":
    main()
