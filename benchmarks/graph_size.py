"""How compile time grows when a graph is ten times larger, with the disk cache off.

python benchmarks/graph_size.py
"""

import argparse
import functools
import os

import numpy as np
from timing import timed
from workloads import deep_transformer, distinct_layers

import numfuse as nf


def elementwise_chain(count):
    def function(x, steps):
        for step in steps:
            x = step(x) * 0.5 + x
        return x

    return function, (np.ones(1000), (np.sin, np.tanh, np.abs, np.sqrt) * 5 * count)


def compile_seconds(function, arguments):
    return timed(lambda: nf.jit(function, strict=True).lower(*arguments).compile())[1]


def gradient(build, count):
    work = build(count)
    return nf.value_and_grad(work.fn), work.args


GRAPHS = {
    "elementwise chain": elementwise_chain,
    "gradient, no layers alike": lambda count: gradient(distinct_layers, 3 * count),
    "gradient of a transformer": functools.partial(gradient, deep_transformer),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2, help="the best counts (default: 2)")
    rounds = range(max(1, parser.parse_args().rounds))
    os.environ["NUMFUSE_CACHE"] = "0"
    for title, build in GRAPHS.items():
        compile_seconds(*build(1))  # What a process does only once would flatter the ratio.
        small, large = (min(compile_seconds(*build(n)) for _ in rounds) for n in (1, 10))
        print(f"{title:28}{small * 1e3:8.0f} ms{large * 1e3:8.0f} ms{large / small:7.1f}x")


if __name__ == "__main__":
    main()
