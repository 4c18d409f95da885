"""Race numfuse against NumPy, JAX, IREE, torch.compile, Numba and Pythran on the same programs.

    python benchmarks/race.py --kind fusion,matrix --engines numpy,jax,numfuse

Each engine runs in a process of its own, so that thread pools do not compete, and its answers on
two sets of inputs are checked against plain NumPy. For gradients, eager PyTorch stands in for
NumPy. A ratio is the best peer's time over numfuse's, and the score is their geometric mean.
torch.compile's first call benefits from its disk cache after one run.
IREE compiles what JAX lowers. Pythran runs the programs with loops, and needs a C++ compiler.
"""

import argparse
import functools
import importlib.util
import json
import statistics
import warnings
from pathlib import Path

import numpy as np
import optree
from engines import ENGINES, converted, plain
from timing import in_new_process, seconds_per_call, timed
from workloads import WORKLOADS, seeded

BUILDS = {build.__name__: build for build in WORKLOADS}
KINDS = ("fusion", "matrix", "training", "loops", "kernels", "call")
SEEDS = (0, 1)


def snapshot(result):
    return [np.asarray(leaf).copy() for leaf in optree.tree_leaves(result)]


def calls(engine, build):
    """The engine's call of the workload, on each set of inputs."""
    function, convert = engine(seeded(build, SEEDS[0]))
    inputs = (converted(convert, seeded(build, seed).args) for seed in SEEDS)
    return [functools.partial(function, *arguments) for arguments in inputs]


def agrees(got, want):
    if [(a.shape, a.dtype) for a in got] != [(b.shape, b.dtype) for b in want]:
        return False
    return all(
        np.linalg.norm(a - b) <= (1e-8 if b.dtype == np.float64 else 1e-3) * np.linalg.norm(b)
        for a, b in zip(got, want, strict=True)
    )


def measure(engine, names, seconds):
    """For each workload, its first and its steady time, or why it has none."""
    warnings.simplefilter("ignore")
    results, answers = {}, {}
    for name in names:
        try:
            call, other_call = calls(ENGINES[engine], BUILDS[name])
            answer, first = timed(call)
            answer = snapshot(answer)  # Later calls may write to the same memory.
            results[name] = {"first": first, "time": seconds_per_call(call, seconds, least=5)}
            answers[name] = answer + snapshot(other_call())
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {error}"[:160]}
    for name, got in answers.items():  # Last, so that BLAS threads disturb no timing.
        if not agrees(got, snapshot([call() for call in calls(plain, BUILDS[name])])):
            results[name] = {"error": "wrong answer"}
    return results


def measure_apart(engine, names, seconds):
    arguments = "--child", engine, "--only", ",".join(names), "--seconds", seconds
    results = in_new_process(__file__, *arguments)
    return dict.fromkeys(names, results) if "error" in results else results


def race(engines, names, rounds, seconds):
    """Each engine's best round, by workload. An error wins, so that no later round hides it."""
    table = {name: {} for name in names}
    for engine in engines * rounds:
        for name, result in measure_apart(engine, names, seconds).items():
            earlier = table[name].get(engine, result)
            table[name][engine] = min(earlier, result, key=lambda r: r.get("time", 0))
    return table


def ratio(row):
    times = {engine: result["time"] for engine, result in row.items() if "time" in result}
    ours = times.pop("numfuse", None)
    return min(times.values()) / ours if ours and times else 0.0


def print_table(table, engines, verbose):
    print(f"{'ms per call (first call)':24}", *(f"{engine:>17}" for engine in engines), "  ratio")
    for name, row in table.items():
        cells = [
            f"{result['time'] * 1e3:.4g} ({result['first'] * 1e3:.0f})" if "time" in result else "-"
            for result in row.values()
        ]
        print(f"{name:24}", *(f"{cell:>17}" for cell in cells), f"{ratio(row):7.2f}")
        for engine, result in row.items():
            if "error" in result and (verbose or engine == "numfuse"):
                print(f"    {engine}:", *result["error"].split())


def some_of(choices):
    def parse(text):
        chosen = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in chosen if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return chosen

    return {"type": parse, "default": list(choices), "help": f"any of {', '.join(choices)}"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kind", **some_of(KINDS))
    parser.add_argument("--only", **some_of(BUILDS))
    parser.add_argument("--engines", **some_of(ENGINES))
    parser.add_argument("--rounds", type=int, default=2, help="the best counts (default: 2)")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each timing (default: 0.4)")
    parser.add_argument("--verbose", action="store_true", help="say why a peer has no time")
    parser.add_argument("--json", type=Path, help="also write the results here, for chart.py")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, options.only, options.seconds)))
        return 0

    names = [name for name in options.only if BUILDS[name]().kind in options.kind]
    if not names or options.rounds < 1:
        parser.error("there is nothing to run: check --only, --kind and --rounds")
    if "numfuse" not in options.engines or len(options.engines) < 2:
        parser.error("--engines needs numfuse and at least one other")
    if missing := [engine for engine in options.engines if not importlib.util.find_spec(engine)]:
        parser.error(f"install {', '.join(missing)} (see `make bench`), or choose --engines")

    table = race(options.engines, names, options.rounds, options.seconds)
    print_table(table, options.engines, options.verbose)
    kinds = {name: BUILDS[name]().kind for name in names}
    if options.json:
        results = {
            name: {"kind": kinds[name], "ratio": ratio(row), "engines": row}
            for name, row in table.items()
        }
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    ratios = [ratio(row) for row in table.values()]
    if not all(ratios):
        print(f"no score: {ratios.count(0)} of {len(ratios)} workloads have no ratio")
        return 1
    for kind in dict.fromkeys(kinds.values()):
        own = [ratio(table[name]) for name in names if kinds[name] == kind]
        print(f"{kind:24}{statistics.geometric_mean(own):.2f}x")
    print(
        f"score {statistics.geometric_mean(ratios):.2f}x the best peer, lowest {min(ratios):.2f}x"
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
