"""The table of effects: the calls into Python of which all that they can touch is known.

`print(x)` only writes output, and `scipy.special.jv(0, x)` only computes from its arguments, so
each may be a host call. `solver.step(x)` might read or write anything that the compiled code is
holding a copy of. It is a graph break: CPython runs it, on the real objects.

A row names a module or a class, and some of its members. `*` is every public one, and `-name`
leaves one out. The first row that fits counts, and a function is matched by identity, so a patched
one is not listed. A function for which numfuse has a lowering is pure, and needs no row.
"""

from __future__ import annotations

import enum
import functools
import io
import logging
import pathlib
import random
import re
import sys
from collections.abc import Iterable, Iterator, MappingView, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.origins import is_written_in_c, user_location
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.texts import Text
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, Tracer


class Effect(enum.Enum):
    PURE = "computes from its arguments, and changes at most those"
    OUTPUT = "prints, logs or warns"
    WRITES = "writes to a file, which only a call that is not listed can read"
    DRAWS = "advances or seeds the random stream that it belongs to"
    CLOCK = "reads a clock, or waits"


class Result(enum.Enum):
    """What a trial on examples shows of the result. The rest may depend on the data."""

    SHAPED = "its type, dtype and shape"
    TYPED = "its type and dtype"
    OPEN = "a guess, which will do only where the graph cannot break"


@dataclass(frozen=True)
class Entry:
    effect: Effect
    result: Any  # A `Result`, or else an example of the result.
    writes_first: bool = False  # Whether it changes its first argument, whatever a trial shows.


SHAPED, TYPED, OPEN = (Entry(Effect.PURE, result) for result in Result)
OUTPUT = Entry(Effect.OUTPUT, None)
DRAW = Entry(Effect.DRAWS, Result.SHAPED)
_LEVELS = "debug info warning error critical log"
_LOGGERS = "logging.Logger logging.RootLogger"
_IN_PLACE = "iadd isub imul imatmul itruediv ifloordiv imod ipow ilshift irshift iand ior ixor"
_GENERATORS = "numpy.random.Generator numpy.random.RandomState random.Random"
_VALUES = "builtins.str builtins.bytes builtins.range builtins.frozenset"
_NUMBERS = "builtins.int builtins.float builtins.complex"

TABLE: Sequence[tuple[Entry, str, str]] = (
    (OUTPUT, "builtins", "print"),
    (OUTPUT, "pprint", "pprint pp"),
    (OUTPUT, "warnings", "warn"),
    (OUTPUT, f"logging {_LOGGERS}", _LEVELS),
    (Entry(Effect.WRITES, None), "numpy", "save savez savez_compressed savetxt"),
    (OUTPUT, "io.TextIOWrapper io.StringIO", "flush"),
    (OUTPUT, "tqdm.tqdm", "set_description set_postfix set_postfix_str write close"),
    (Entry(Effect.WRITES, 0), "io.TextIOWrapper io.StringIO", "write"),
    (Entry(Effect.OUTPUT, logging.root), "logging", "getLogger"),
    (Entry(Effect.OUTPUT, True), _LOGGERS, "isEnabledFor"),
    (Entry(Effect.OUTPUT, Result.OPEN), "tqdm.tqdm", "update"),
    (Entry(Effect.CLOCK, 0.0), "time", "time perf_counter monotonic process_time"),
    (Entry(Effect.CLOCK, 0), "time", "time_ns perf_counter_ns monotonic_ns process_time_ns"),
    (Entry(Effect.CLOCK, None), "time", "sleep"),
    (Entry(Effect.DRAWS, None), "numpy.random", "seed"),
    (replace(DRAW, writes_first=True), _GENERATORS, "shuffle"),
    (replace(DRAW, result=Result.OPEN), "random.Random", "getrandbits"),
    (DRAW, _GENERATORS, "*"),
    (DRAW, "numpy.random", "default_rng Generator RandomState SeedSequence"),
    (DRAW, "numpy.random", "PCG64 PCG64DXSM MT19937 Philox SFC64"),
    (DRAW, "random", "Random"),
    (Entry(Effect.PURE, 0.0), "builtins", "float"),
    (Entry(Effect.PURE, 0j), "builtins", "complex"),
    (Entry(Effect.PURE, 0), "builtins operator", "int len hash index"),
    (Entry(Effect.PURE, True), "builtins operator", "bool isinstance is_ contains"),
    (Entry(Effect.PURE, True), "builtins", "hasattr callable"),
    (Entry(Effect.PURE, None, writes_first=True), "operator", "setitem delitem"),
    (replace(TYPED, writes_first=True), "operator", _IN_PLACE),
    (TYPED, "builtins", "abs all any ascii bin bytes chr divmod format hex oct ord repr round str"),
    (OPEN, "builtins", "list max min pow sorted sum tuple"),
    (OPEN, "operator", "pow"),
    (OPEN, "math", "comb factorial lcm perm prod"),
    (TYPED, "math cmath operator unicodedata", "* -call -attrgetter -methodcaller"),
    (TYPED, f"{_VALUES} {_NUMBERS}", "*"),
    (TYPED, "builtins", "range"),
    (TYPED, "bisect", "bisect_left bisect_right"),
    (OPEN, "re string textwrap fractions statistics", "* -purge"),
    (OPEN, "decimal", "Decimal"),
    (OPEN, "pathlib", "Path PurePath"),
    (OPEN, "re.Pattern fractions.Fraction decimal.Decimal numpy.dtype", "*"),
    (TYPED, "numpy.lib.array_utils", "normalize_axis_index normalize_axis_tuple"),
    (TYPED, "numpy.ndarray numpy.generic", "* -tofile -dump -resize -setflags"),
    (OPEN, "numpy", "poly roots real_if_close"),
    (OPEN, "numpy.linalg", "eig eigvals"),
    (TYPED, "numpy.linalg", "lstsq"),
    (SHAPED, "numpy.linalg numpy.fft", "*"),
    (TYPED, "numpy", "array2string array_repr array_str base_repr binary_repr bytes_ dtype str_"),
    (TYPED, "numpy", "busday_count busday_offset datetime64 datetime_as_string datetime_data"),
    (TYPED, "numpy", "einsum_path finfo format_float_positional format_float_scientific iinfo"),
    (TYPED, "numpy", "frombuffer fromiter fromstring is_busday isdtype mintypecode timedelta64"),
    (TYPED, "numpy", "clongdouble longdouble longlong ndindex ulonglong"),
    (OPEN, "numpy", "asmatrix bmat broadcast matrix min_scalar_type poly1d"),
    (OPEN, "numpy.lib.scimath numpy.lib.stride_tricks numpy.strings numpy.char numpy.ma", "*"),
    (OPEN, "numpy.polynomial.polynomial numpy.polynomial.chebyshev numpy.polynomial.legendre", "*"),
    (OPEN, "numpy.polynomial.hermite numpy.polynomial.hermite_e numpy.polynomial.laguerre", "*"),
    (OPEN, "scipy.special", "comb factorial factorial2 factorialk perm stirling2"),
    (SHAPED, "scipy.special", "* -errstate -geterr -seterr"),
    (SHAPED, "scipy.fft", "* -get_workers -set_workers -register_backend -set_backend"
     " -set_global_backend -skip_backend"),
    (TYPED, "scipy.ndimage scipy.spatial.distance", "* -directed_hausdorff"),
    (OPEN, "scipy.linalg", "eig funm lstsq matrix_balance ordqz qz schur signm sqrtm"),
    # These three draw from NumPy's global stream.
    (TYPED, "scipy.linalg", "* -clarkson_woodruff_transform -fractional_matrix_power -logm"),
    (TYPED, "scipy.signal", "convolve convolve2d correlate correlate2d detrend fftconvolve filtfilt"
     " hilbert lfilter medfilt oaconvolve periodogram resample savgol_filter sosfilt sosfiltfilt"
     " welch"),
    (TYPED, "scipy.integrate", "cumulative_simpson cumulative_trapezoid romb simpson trapezoid"),
    (TYPED, "scipy.optimize", "linear_sum_assignment nnls"),
    (TYPED, "scipy.stats", "entropy gmean hmean kurtosis rankdata sem skew zscore"),
    (OPEN, "scipy.signal scipy.signal.windows scipy.constants scipy.fftpack scipy.spatial", "*"),
    (OPEN, "scipy.stats", "binned_statistic boxcox chisquare circmean circstd circvar describe gstd"
     " iqr kendalltau linregress median_abs_deviation mode moment pearsonr percentileofscore pmean"
     " scoreatpercentile spearmanr trim_mean variation wasserstein_distance"),
    (OPEN, "scipy.sparse.csgraph numpy.polynomial.polyutils", "*"),
    (OPEN, "scipy.cluster.hierarchy scipy.cluster.vq", "cophenet fcluster linkage vq whiten"),
    (OPEN, "scipy.integrate", "* -qmc_quad"),
    (OPEN, "scipy.interpolate", "* -BarycentricInterpolator -barycentric_interpolate"),
    (OPEN, "scipy.optimize", "* -basinhopping -check_grad -differential_evolution -dual_annealing"
     " -quadratic_assignment -shgo -show_options"),
)  # fmt: skip
_PRESENT = ("now", "today")  # NumPy reads the clock to make a date of either.
# Python runs these only to show something, so that a graph break at one needs no warning.
_OUTPUT_PACKAGES = ("logging", "tqdm", "rich", "loguru", "pprint", "warnings")
_FOR_SHOW = ("formatting", "str", "repr", "format", "numpy.printoptions", "numpy.set_printoptions")
_PRIVATE_MODULES = re.compile(r"\._\w+(\.[a-z_]\w*)*(?=\.\w)")  # As in `numpy._core.numeric.f`.
STREAMS = (
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence),
    random.Random,
)
# Objects of these classes hold nothing that compiled code could hold too.
_SELF_CONTAINED = (
    *(str, bytes, range, np.dtype, pathlib.PurePath, logging.Logger, io.TextIOWrapper, io.StringIO),
    *STREAMS,
)
# Python calls special methods unasked. Those of these modules read only their own object.
_PLAIN_MODULES = (
    *("argparse", "collections", "collections.abc", "enum", "fractions", "numbers", "typing"),
    *("logging", "pathlib", "pathlib._abc", "pathlib._local", "random", "numpy._core.getlimits"),
)


@functools.lru_cache(maxsize=4096)
def _rows(name: str) -> list[tuple[Entry, str]]:
    def lists(names: Sequence[str]) -> bool:
        is_public = not name.startswith("_") or name.endswith("__")
        return name in names or (is_public and "*" in names and f"-{name}" not in names)

    rows = ((entry, paths) for entry, paths, names in TABLE if lists(names.split()))
    return [(entry, path) for entry, paths in rows for path in paths.split()]


def _owners(name: str, kind: type) -> Iterator[tuple[Entry, Any]]:
    """The modules, or the classes, that list a member of this name. None is imported for this."""
    for entry, path in _rows(name):
        module, _, last = path.rpartition(".")
        parent = getattr(sys.modules.get(module), "__dict__", {})
        if isinstance(owner := sys.modules.get(path) or parent.get(last), kind):
            yield entry, owner


def of_method(cls: type, name: str) -> Entry | None:
    """A subclass that is written in Python may override anything, so it needs its own row."""
    for entry, owner in _owners(name, type):
        if cls is owner or (issubclass(cls, owner) and is_written_in_c(cls)):
            return entry
    return None


def of(function: Any) -> Entry | None:
    """The table's entry for a real function, class or method."""
    name = None if isinstance(function, Tracer) else getattr(function, "__name__", None)
    if not isinstance(name, str):
        return None
    for entry, module in _owners(name, ModuleType):
        if vars(module).get(name) is function:
            return entry
    if lowering := lowerings.lookup(function):
        return None if lowering.is_taught else TYPED
    receiver = getattr(function, "__self__", None)
    if isinstance(receiver, np.ufunc):
        return of(receiver) and TYPED
    if isinstance(function, np.ufunc):
        return SHAPED if vars(np).get(name) is function else None
    if receiver is None:
        cls = getattr(function, "__objclass__", None)
    else:
        cls = receiver if isinstance(receiver, type) else type(receiver)
    return of_method(cls, name) if cls else None


def class_of(item: Any) -> type:
    """Of what `item` stands for. For an opaque object, it may be only a guess."""
    if isinstance(item, Opaque):
        return type(item.example)
    return item.python_type if isinstance(item, Traced | Text) else type(item)


def is_pure(function: Any) -> bool:
    return (entry := of(function)) is not None and entry.effect is Effect.PURE


def may_read_clock(function: Any, arguments: Any) -> bool:
    """As `np.datetime64("now")` does, or `np.array(["today"], "M8")`."""
    texts = (leaf for leaf in structures.nested(arguments) if type(leaf) is str)
    is_numpys = str(getattr(function, "__module__", None)).startswith("numpy")
    return is_numpys and any(text.lower() in _PRESENT for text in texts)


def _has_plain_methods(cls: type) -> bool:
    """Whether showing, comparing or converting an instance runs only listed code."""
    return all(
        method.__globals__.get("__name__") in _PLAIN_MODULES
        for base in cls.__mro__
        if not is_written_in_c(base)
        for name, method in vars(base).items()
        if name.startswith("__") and name != "__init__" and isinstance(method, FunctionType)
    )


def _inert_parts(item: Any) -> Iterable[Any] | None:
    """What Python can reach through this, or None if that could be anything."""
    if isinstance(item, Choice):
        return item.options
    if isinstance(item, Opaque):
        example = item.example
        is_listed = isinstance(example, _SELF_CONTAINED) and _has_plain_methods(type(example))
        return () if is_listed or example is sys.stdout or example is sys.stderr else None
    if isinstance(item, Traced | Text | structures.Standin):
        return ()
    if isinstance(item, type):
        return () if issubclass(item, Warning) or is_written_in_c(item) or is_pure(item) else None
    if callable(item):
        return () if is_pure(item) else None
    if not _has_plain_methods(type(item)):
        return None
    if isinstance(item, MappingView | frozenset):
        return list(item)  # type: ignore[arg-type]
    if isinstance(item, BaseException):
        return item.args
    if not structures.is_container(item):
        return ()
    if structures.standard_base(type(item)) is object:  # It is known by its identity.
        return None
    layout, values = structures.split(item)
    return [*values, layout.items]


def are_inert(items: Any) -> bool:
    """Whether Python, given these, can reach nothing else and runs only listed code."""
    seen: dict[int, Any] = {}
    pending = [items]
    while pending:
        if id(item := pending.pop()) not in seen:
            seen[id(item)] = item
            if (parts := _inert_parts(item)) is None:
                return False
            pending += parts
    return True


class Intended(CaptureError):
    """The user means Python to run this line, so it needs no warning."""


class OutputOnly(Intended):
    """Python runs this line only to print, to log or to show progress."""


def intended(message: str, hint: str) -> CaptureError:
    kind = Intended if current().decisions.may_break else CaptureError
    return kind(message, user_location(), hint)


def graph_break(name: str, function: Any, args: Sequence[Any]) -> CaptureError:
    def is_for_output(item: Any) -> bool:
        item = item.example if isinstance(item, Opaque) else item
        item = item.__func__ if isinstance(item, MethodType) else item
        owner = item if isinstance(item, type | FunctionType) else type(item)
        is_stream = item is sys.stdout or item is sys.stderr
        return is_stream or str(owner.__module__).partition(".")[0] in _OUTPUT_PACKAGES

    name = _PRIVATE_MODULES.sub("", name)
    is_output = name in _FOR_SHOW or of(function) is OUTPUT
    is_output = is_output or any(map(is_for_output, (function, *args[:1])))
    message = f"only Python can handle {name}" if " " in name else f"only Python can run `{name}`"
    hint = "move that out of the function, or declare it with `nf.host_call`"
    given = [type(item.example) for item in args if isinstance(item, Opaque)]
    if given and given[0].__name__ not in name:
        message += f" on this `{given[0].__name__}`"
        if hasattr(given[0], "__array__"):
            hint = f"work on NumPy arrays, taken out of the `{given[0].__name__}` beforehand"
    return (OutputOnly if is_output else CaptureError)(message, user_location(), hint)
