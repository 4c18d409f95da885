"""Splits a module's text in two, so that two threads can compile it.

LLVM compiles a function that is never inlined nearly alike wherever its callers are. So those
functions, and the exported ones, are the *roots* that are shared out. Each half declares the
other's roots, and has its own copy of what its roots may inline. Of

    numfuse_main    500 lines, calls kernel1, kernel2 and kernel3
    kernel1         100 lines, calls exp
    kernel2         600 lines, noinline, calls exp
    kernel3          50 lines, noinline
    exp              80 lines

one half defines `numfuse_main`, `kernel1` and `exp`. The other defines `kernel2`, `kernel3` and
another `exp`. The linker joins them.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

# Lines, once inlined. A second module costs as much to start as about a hundred do to compile.
_FEWEST_IN_HALF = 300
_BLOCK_LINES = 8  # What a basic block costs, beside its own lines.
_DEFINITION = re.compile(
    r'^define (internal )?([^@\n]*@"([^"]+)"[^\n]*)(\n\{\n.*?\n\})', re.M | re.S
)
_NAME = re.compile(r'@"([^"]+)"')
# Each half would have its own of these. That is right if only one uses it, and it is not exported.
_VARIABLE = re.compile(
    r'^@"([^"]+)" = (?!external |(?:internal|private) constant )(internal )?', re.M
)


class _Function(NamedTuple):
    is_internal: bool
    head: str
    body: str
    uses: list[str]  # A name for each call of a function, and each use of its address.

    @property
    def is_root(self) -> bool:
        return not self.is_internal or "noinline" in self.head.rpartition(")")[2].split()


def halves(text: str) -> list[str]:
    """Two modules that together define what this one does, or else itself. It has no recursion."""
    if text.count("\n") < _FEWEST_IN_HALF:
        return [text]
    functions = {
        name: _Function(bool(internal), head, body, _NAME.findall(body))
        for internal, head, name, body in _DEFINITION.findall(text)
    }
    roots = {name for name, function in functions.items() if function.is_root}

    def inlined(name: str) -> list[str]:
        return [used for used in functions[name].uses if used in functions and used not in roots]

    @functools.cache
    def lines(name: str) -> int:
        body = functions[name].body
        return body.count("\n") + _BLOCK_LINES * body.count(":\n") + sum(map(lines, inlined(name)))

    sides: list[list[str]] = [[], []]
    totals = [0, 0]
    for name in sorted(roots, key=lambda name: (-lines(name), name)):
        lighter = totals.index(min(totals))
        sides[lighter].append(name)
        totals[lighter] += lines(name)
    if min(totals) < _FEWEST_IN_HALF:
        return [text]
    for side in sides:
        for name in side:  # It grows meanwhile.
            side += [used for used in dict.fromkeys(inlined(name)) if used not in side]
    wanted = [{used for name in side for used in functions[name].uses} for side in sides]
    common = _DEFINITION.sub("", text)
    for name, internal in _VARIABLE.findall(common):
        if not internal or all(name in names for names in wanted):
            return [text]

    def half(defined: set[str], imported: set[str], exported: set[str]) -> str:
        parts = [common]
        for name, function in functions.items():
            if name in defined:
                linkage = "internal " if function.is_internal and name not in exported else ""
                parts.append(f"define {linkage}{function.head}{function.body}")
            elif name in imported:
                parts.append(f"declare {function.head}")
        return "\n".join(parts)

    first, second = (names & roots for names in wanted)
    return [half(set(sides[0]), first, second), half(set(sides[1]), second, first)]
