"""Tells the user's code from well-known libraries and from numfuse itself.

That decides how far capture follows a call, and never what the call is assumed to do: only
`host.effects` and the lowerings say that. Messages name the user's lines, and the user's functions
are split at graph breaks. A library's function is captured whole or not at all: see
`python.library_source`. A package that is not named here counts as the user's.
"""

from __future__ import annotations

import enum
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from numfuse.ir.location import Location

# Packages whose insides are not numeric Python, so that following a call would only cost time.
_NOT_NUMERIC = frozenset(
    """
    pandas matplotlib PIL tqdm rich loguru sympy mpmath h5py xarray cv2 torch jax jaxlib tensorflow
    numba llvmlite cupy mpi4py safetensors tokenizers transformers huggingface_hub requests IPython
    ipykernel pytest _pytest optree ml_dtypes
    """.split()  # noqa: SIM905
)
_LIBRARIES = _NOT_NUMERIC | {"numpy", "scipy", "sklearn", "skimage", "opt_einsum"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_POLYFILLS = (
    "numfuse.frontend.polyfills",
    "numfuse.libraries.stdlib.polyfills",
    "numfuse.libraries.scipy.polyfills",
    "numfuse.libraries.scipy.solving.polyfills",
)
# These parts of numfuse are written as a user would write them, and are captured likewise.
_CAPTURED_PARTS = (
    "numfuse.nn",
    "numfuse.optim",
    "numfuse.random",
    "numfuse.demo",
    "numfuse.api.control",
    *_POLYFILLS,
)

COVERED: dict[str, set[str]] = {}  # By a class's name, the packages that cover it: see `cover`.

_location = functools.lru_cache(maxsize=256)(Location)
_ONLY_IN_C = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE.


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    NUMFUSE = enum.auto()


@functools.cache
def module_origin(name: str) -> Origin:
    package = name.partition(".")[0]
    if package == "numfuse":
        return Origin.USER if name.startswith(_CAPTURED_PARTS) else Origin.NUMFUSE
    if package in sys.stdlib_module_names:
        # A user's `signal.py` or `test.py` may shadow the standard module of that name.
        file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY
        return Origin.LIBRARY if file.startswith(_STANDARD_LIBRARY) else Origin.USER
    return Origin.LIBRARY if package in _LIBRARIES else Origin.USER


def origin(item: Any) -> Origin:
    """Who wrote this function, class or module, or else the class of this object."""
    if isinstance(item, FunctionType):
        name = item.__globals__.get("__name__")  # `functools.wraps` changes `__module__`.
    elif isinstance(item, ModuleType):
        name = item.__name__
    else:
        cls = item if isinstance(item, type) else type(item)
        if is_written_in_c(cls):
            return Origin.LIBRARY
        # `dataclasses.make_dataclass` and `types.new_class` leave this as their classes' module.
        name = None if cls.__module__ == "types" else cls.__module__
    return module_origin(name) if isinstance(name, str) else Origin.USER


def is_written_in_c(cls: type) -> bool:
    """If so, its instances may have state that is not in their attributes."""
    if cls.__flags__ & _ONLY_IN_C:
        return True
    return getattr(vars(cls).get("__new__"), "__self__", None) is cls  # As pybind11's have.


def is_users(item: Any) -> bool:
    return origin(item) is Origin.USER


def cover(package: str, *names: str) -> None:
    """Have capture take apart the instances of these classes of a library, as it does the user's.

    They can then be made, passed in and returned. Their state must all be in their attributes.
    Their methods are still a library's functions, each of which is lowered, captured whole, or
    left to Python.
    """
    for name in names:
        COVERED.setdefault(name, set()).add(f"{package}.")


def is_covered(item: Any) -> bool:
    """Whether this is a class that `cover` has named, or an instance of exactly that class."""
    cls = item if issubclass(type(item), type) else type(item)
    packages = COVERED.get(cls.__qualname__)
    return packages is not None and f"{cls.__module__}.".startswith(tuple(packages))


def is_modelled(item: Any) -> bool:
    """Whether capture itself looks up the attributes and special methods of this class."""
    return is_users(item) or is_covered(item)


def _package(item: FunctionType | type) -> str:
    name = item.__globals__.get("__name__") if isinstance(item, FunctionType) else item.__module__
    return str(name).partition(".")[0]


def may_be_numeric(item: FunctionType | type) -> bool:
    return _package(item) not in _NOT_NUMERIC


def is_third_party(item: Any) -> bool:
    """Whether this is a numeric library's function or class, written in Python."""
    is_class = isinstance(item, type) and not is_written_in_c(item)
    is_python = is_class or isinstance(item, FunctionType)
    return is_python and _package(item) in _LIBRARIES and may_be_numeric(item)


def is_internal_frame(frame: FrameType) -> bool:
    return is_internal_code(frame.f_code)


def is_internal_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_user_frame(frame: FrameType) -> bool:
    if is_internal_frame(frame) or frame.f_code.co_qualname.startswith("__create_fn__"):
        return False
    name = frame.f_globals.get("__name__")
    return not isinstance(name, str) or module_origin(name) is Origin.USER


def _next_user_frame(frame: FrameType | None) -> FrameType | None:
    # Most frames are numfuse's own, and every node asks, so those are skipped without a call.
    while frame and (frame.f_code.co_filename.startswith(_PACKAGE) or not is_user_frame(frame)):
        frame = frame.f_back
    return frame


def user_frames() -> Iterator[FrameType]:
    """The user's frames on the stack, innermost first."""
    frame = _next_user_frame(sys._getframe(1))
    while frame:
        yield frame
        frame = _next_user_frame(frame.f_back)


def is_in_polyfill() -> bool:
    """Whether the innermost code being captured is a polyfill's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_frame(frame):
        if frame.f_globals.get("__name__", "").startswith(_POLYFILLS):
            return True
        frame = frame.f_back
    return False


def defined_at(function: Any) -> Location:
    """Where a callable's code starts, under any wrappers."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return defined_at(function.func)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return Location("<unknown>", 0, getattr(function, "__name__", "function"))
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


def user_location() -> Location | None:
    if frame := _next_user_frame(sys._getframe(1)):
        return _location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return None
