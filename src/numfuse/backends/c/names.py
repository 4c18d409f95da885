"""Names that are safe in a header, whether C or C++ includes it."""

from __future__ import annotations

import ctypes.util
import re
import unicodedata

from numfuse.backends.c.platforms import ExportError

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum explicit export extern
    false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq
"""
_MACROS = """
    BUFSIZ EOF FILE I INFINITY MAXFLOAT NAN NULL SNAN WEOF complex errno imaginary linux
    math_errhandling noreturn stderr stdin stdout unix
"""
_TAKEN = frozenset((_KEYWORDS + _MACROS).split())
# What standard headers may define: types, constants such as INT32_MAX and M_PI, and error numbers.
_STANDARD = re.compile(r"\w+_t|[A-Z0-9]+_\w*[A-Z0-9]|E[A-Z0-9]{2,}|numfuse_\w+")
# What the C library declares, or a program needs, that is no symbol of the shared library.
_UNLISTED = frozenset(
    """
    alloca assert atexit fpclassify isfinite isnormal main offsetof pow10 signbit std
    """.split()  # noqa: SIM905
)


def _is_in_c_library(name: str) -> bool:
    """This machine's library stands for the target's. A look in libm takes in libc."""
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    try:
        library[name]
    except AttributeError:
        return name in _UNLISTED or name.startswith("pthread_")
    return True


def require_exportable(name: str) -> None:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        problem = "is not a C identifier"
    elif name in _TAKEN or re.match(r"_[_A-Z]|numfuse_|llvm$|(u?int\w*|size|w?char\d*)_t$", name):
        problem = "is reserved in C, C++ or the code generator"
    elif _is_in_c_library(name):
        problem = "would replace a function of the C library"
    else:
        return
    raise ExportError(
        f"the name {name!r} {problem}",
        hint="choose another, of ASCII letters, digits and underscores, that starts with a letter",
    )


class Namer:
    """Gives each parameter a name of its own, as near to Python's as C allows."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def __call__(self, spelling: str) -> str:
        letters = unicodedata.normalize("NFKD", spelling).encode("ascii", "ignore").decode()
        stem = "_".join(re.findall("[A-Za-z0-9]+", letters))
        if not stem[:1].isalpha():
            stem = f"argument{stem}"
        name, number = stem, 1
        while (safe := _avoiding_keywords(name)) in self._used:
            number += 1
            name = f"{stem}_{number}"
        self._used.add(safe)
        return safe


def _avoiding_keywords(name: str) -> str:
    return f"{name}_" if name in _TAKEN or _STANDARD.fullmatch(name) else name
