"""The time to compile for large data, over that for small. It should stay near 1.

python benchmarks/data_sizes.py
"""

import argparse
import os

import numpy as np
from timing import print_summary, timed

import numfuse as nf

SMALL, LARGE = 1000, 100_000


def programs(size):
    knots = np.linspace(0, 1, size)
    whole, members = 1000 * np.arange(size), set(range(size))
    return {
        "interp": lambda x: np.interp(x, knots, knots),
        "isin, floats": lambda x: np.isin(x, knots),
        "isin, integers": lambda x: np.isin(x.astype(int), whole),
        "searchsorted": lambda x: np.searchsorted(knots, x),
        "histogram": lambda x: np.histogram(x, knots),
        "polyval": lambda x: np.polyval(knots, x),
        "convolve": lambda x: np.convolve(knots, x),
        "arange": lambda x: np.cumsum(np.arange(size)) * x[0],
        "in a set": lambda x: int(x[0]) in members,
    }


def compile_seconds(function):
    return timed(lambda: nf.jit(function, strict=True).lower(np.zeros(500)).compile())[1]


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    os.environ["NUMFUSE_CACHE"] = "0"
    compile_seconds(lambda x: np.cumsum(x[x > 0]))  # This builds what all programs share.
    print(f"{'ms':18}{SMALL:8,}{LARGE:9,}  ratio")
    ratios, larger = [], programs(LARGE)
    for name, function in programs(SMALL).items():
        small, large = compile_seconds(function), compile_seconds(larger[name])
        ratios.append(large / small)
        print(f"{name:18}{small * 1e3:8.0f}{large * 1e3:9.0f}{ratios[-1]:7.2f}")
    print_summary("large over small", ratios)


if __name__ == "__main__":
    main()
