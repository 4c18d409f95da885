"""Times each function alone against NumPy, at about a million elements.

    python benchmarks/functions.py [--only sum np.sort ...]

The calls come from the table that the tests check. Sizes grow until an argument or the result has
a million elements, or, for work that is more than linear, until NumPy takes a while.
"""

import argparse
import ast
import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optree
from timing import timed

import numfuse as nf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from numpy_table import INPUTS, Row, make_input, read_rows

BAR = 1.5  # The most that a function may take, in units of NumPy's time.
ELEMENTS = 10**6
SIDES = (10, 32, 100, 316, 1000, 3162, 10**4, 31622, 166667, ELEMENTS)
LONG_ENOUGH = 0.015  # Seconds in NumPy at which the sizes stop growing, if the work is not linear.
READS_THE_ELEMENTS = 2e-4  # Seconds. A view, or a fact about the type, takes far less.
SECONDS_EACH = 0.04
NAP = 0.02  # Seconds. Longer than the tick at which other threads' processor time is counted.
MOST_NAPS = 25


def ascending(size: int) -> Any:
    return np.sort(np.random.default_rng(size).normal(size=size))


def positive_definite(side: int) -> Any:
    matrix = table_input("s", "float64", side)
    return matrix @ matrix.T


def integers(high: int, seed: int = 0, dtype: Any = int) -> Any:
    return np.random.default_rng(seed).integers(0, high, ELEMENTS).astype(dtype)


def matrices(names: str) -> dict[str, Any]:
    return {name: table_input(name, "float64", 1000) for name in names}


# Calls for the functions whose rows in the table touch few elements or do other work too. Each
# has the inputs that are not the table's.
OWN_CALLS: dict[str, Callable[[], dict[str, Any]]] = {
    "np.searchsorted(u, v)": lambda: {"u": ascending(ELEMENTS)},
    "np.searchsorted(u, w)": lambda: {"u": ascending(ELEMENTS), "w": ascending(ELEMENTS - 1)},
    "u.searchsorted(v)": lambda: {"u": ascending(1000)},
    "np.digitize(v, u)": lambda: {"u": ascending(100)},
    "np.interp(v, u, w)": lambda: {"u": ascending(1000), "w": np.cos(ascending(1000))},
    "np.interp(w, u, v)": lambda: {"u": ascending(ELEMENTS), "w": ascending(ELEMENTS - 1)},
    "np.bincount(i)": lambda: {"i": integers(1000)},
    "np.isin(i, j)": lambda: {"i": integers(ELEMENTS), "j": integers(ELEMENTS, 1)[:1000]},
    "np.isin(v, u)": lambda: {"u": ascending(1000)},
    "np.unique(i)": lambda: {"i": integers(1000)},
    "np.repeat(v, i)": lambda: {"i": integers(4)},
    "v.repeat(j[0])": lambda: {"v": ascending(ELEMENTS // 4), "j": np.array([4])},
    "np.compress(h, v)": dict,
    "a.compress(h, 0)": lambda: matrices("a") | {"h": integers(8)[:1000] > 0},
    "np.convolve(u, w)": lambda: {"u": ascending(10_000), "w": ascending(9999)},
    "np.correlate(w, u)": lambda: {"u": ascending(1000)},
    "np.convolve(v, u)": lambda: {"u": ascending(50)},
    "np.correlate(v, u)": lambda: {"u": ascending(7)},
    "np.polyval(u, v)": lambda: {"u": ascending(6)},
    **dict.fromkeys(
        ("np.take(v, i)", "v.take(i)", "np.put(v, i, w)", "v.put(i, w)", "np.add.at(v, i, w)"),
        lambda: {"i": integers(ELEMENTS)},
    ),
    **{
        f"np.{name}.at(v, i, w)": lambda: {"i": integers(ELEMENTS)}
        for name in ("maximum", "multiply")
    },
    "np.put_along_axis(a, i, b, 1)": lambda: (
        matrices("ab") | {"i": integers(1000).reshape(1000, 1000)}
    ),
    "np.fill_diagonal(a, v)": lambda: matrices("a") | {"v": ascending(1000)},
    "np.diag(v)": lambda: {"v": ascending(1000)},
    **{
        f"np.einsum({subscripts!r}, a, b)": lambda: matrices("ab")
        for subscripts in ("ij,ij->i", "ij,jk->ik")
    },
    "np.packbits(h)": dict,
    "np.unpackbits(i)": lambda: {"i": integers(256, dtype=np.uint8)[: ELEMENTS // 8]},
    **{f"np.{name}(h)": dict for name in ("nonzero", "flatnonzero", "argwhere", "count_nonzero")},
    **{f"np.{name}(v)": dict for name in ("cumsum", "sort", "argsort", "median", "histogram")},
    **{f"np.{name}(v, w)": dict for name in ("union1d", "intersect1d", "setdiff1d", "setxor1d")},
    **{f"np.{name}(v, 1000)": dict for name in ("partition", "argpartition")},
    **{f"np.{name}(-2, 9, len(v))": dict for name in ("linspace", "logspace")},
    **{
        f"np.linalg.{name}(s)": lambda: {"s": positive_definite(316)}
        for name in ("cholesky", "qr", "svd", "eigh", "eig")
    },
    **{
        f"np.pad(a, 2, {mode!r})": lambda: matrices("a")
        for mode in ("constant", "reflect", "mean", "median")
    },
    "v[h]": dict,
}


@dataclass
class Case:
    row: Row
    given: Callable[[], dict[str, Any]] | None = None
    arguments: list[Any] = field(default_factory=list)

    def copies(self) -> list[Any]:
        return [item.copy() for item in self.arguments]


def outermost(row: Row) -> str | None:
    """The name of the function that the row ends by calling."""
    last = ast.parse(row.text).body[-1]
    call = last.value if isinstance(last, ast.Expr) else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return None
    name = ast.unparse(call.func)
    return name if name.startswith("np.") else f"ndarray.{call.func.attr}"


def cases() -> Iterator[Case]:
    """For each function, its own calls, or else its first row with the fewest other calls."""
    own = [Case(Row(text, frozenset()), given) for text, given in OWN_CALLS.items()]
    yield from own
    seen = {None, *(outermost(case.row) for case in own)}
    for row in sorted(read_rows(), key=lambda row: row.text.count("(") + row.text.count("[")):
        if (name := outermost(row)) not in seen and run_small(row) is not None:
            seen.add(name)
            yield Case(row)


@functools.cache
def table_input(name: str, dtype: str, side: int) -> Any:
    return make_input(name, dtype, {"rows": side, "columns": side})


def run_small(row: Row) -> str | None:
    """The first dtype for which NumPy accepts the row."""
    for dtype in ("float64", "int64", "uint8"):
        try:
            row.function(*(table_input(name, dtype, SIDES[0]).copy() for name in row.names))
        except (TypeError, ValueError, IndexError, AttributeError):
            continue
        return dtype
    return None


def arrays_in(item: Any) -> list[Any]:
    return [leaf for leaf in optree.tree_leaves(item) if isinstance(leaf, np.ndarray | np.generic)]


def prepare(case: Case) -> bool:
    """Choose the arguments. False if the call only gives views or facts about its arguments."""
    row = case.row
    if case.given:
        given = case.given()
        vectors = {name: table_input(name, "float64", ELEMENTS) for name in "uvwh"}
        case.arguments = [(vectors | given)[name] for name in row.names]
        return True
    dtype, has_matrix = run_small(row), any(len(INPUTS[name]) == 2 for name in row.names)
    for side in SIDES:
        case.arguments = [table_input(name, dtype, side) for name in row.names]
        arguments = case.copies()
        result, seconds = timed(functools.partial(row.function, *arguments))
        arrays = arrays_in(result)
        largest = max((item.size for item in (*arguments, *arrays)), default=0)
        is_slow = seconds > LONG_ENOUGH and seconds / max(largest, 1) > 1e-7
        if largest >= ELEMENTS or is_slow or (has_matrix and side >= 1000):
            break
    is_new = any(not any(np.may_share_memory(x, y) for y in arguments) for x in arrays)
    return (largest >= ELEMENTS or is_slow) and (is_new or seconds > READS_THE_ELEMENTS)


def wait_for_idle_threads() -> None:
    """A library's threads spin after their work, and would take cores from whatever runs next."""
    for _ in range(MOST_NAPS):
        before = time.process_time()
        time.sleep(NAP)
        if time.process_time() - before < NAP / 10:
            return


def least_seconds(function: Callable[..., Any], case: Case, writes: bool) -> float:
    wait_for_idle_threads()
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < SECONDS_EACH and len(samples) < 15):
        arguments = case.copies() if writes else case.arguments
        samples.append(timed(functools.partial(function, *arguments))[1])
    return min(samples)


def measure(case: Case) -> tuple[float, float]:
    """The seconds that NumPy and numfuse take."""
    fast, arguments = nf.jit(case.row.function, strict=True), case.copies()
    fast(*arguments)
    pairs = zip(arguments, case.arguments, strict=True)
    writes = not all(np.array_equal(after, before) for after, before in pairs)
    return least_seconds(case.row.function, case, writes), least_seconds(fast, case, writes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the calls to time")
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    results, skipped = [], []
    for case in cases():
        if not any(part in case.row.text for part in only):
            continue
        if not prepare(case):
            skipped.append(outermost(case.row))
            continue
        theirs, ours = measure(case)
        size = max((item.size for item in case.arguments), default=0)
        results.append((ours / theirs, theirs, ours, size, case.row.text))
    if not results:
        parser.error("no call that does any work matches --only")
    print(f"{'ratio':>6} {'NumPy ms':>9} {'ours ms':>9} {'elements':>9}  call")
    for ratio, theirs, ours, size, text in sorted(results, reverse=True):
        print(f"{ratio:6.2f} {theirs * 1e3:9.3f} {ours * 1e3:9.3f} {size:9}  {text}")
    ratios = [result[0] for result in results]
    print(f"\nLeft out, as views or of fixed size: {', '.join(skipped) or 'none'}")
    print(
        f"{sum(ratio <= BAR for ratio in ratios)} of {len(ratios)} calls take at most {BAR} times "
        f"NumPy's time. Geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"worst {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
