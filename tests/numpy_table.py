"""Reads the table of NumPy calls in libraries/table/, and makes inputs for its rows.

A row is a line of Python over the variables in INPUTS. Braces list alternatives, as in a shell.
`# except ...` names the variants, or `gradient`, in which the row has no meaning or is refused.
"""

import ast
import functools
import itertools
import linecache
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numeric_samples import sample, with_nan

SIZES = {"rows": 4, "columns": 6}
MATRIX = ("rows", "columns")
# The shape of each variable. The dtype of the first group varies, and the others keep theirs.
NUMBERS = {
    **{"a": MATRIX, "b": MATRIX, "v": ("columns",), "w": ("columns",), "u": ("rows",)},
    **{"t": (2, 3, "rows"), "x": ()},
    "s": ("rows", "rows"),  # Far from singular.
    "p": MATRIX,  # Between 0 and 1, if it is inexact.
}
INDEXES = {"i": (5,), "j": MATRIX}  # Valid for the rows of a matrix. Only `i` has negative ones.
MASKS = {"k": MATRIX, "h": ("columns",)}
INPUTS = NUMBERS | INDEXES | MASKS


def make_input(name, dtype="float64", sizes=SIZES):
    shape = [sizes.get(size, size) for size in INPUTS[name]]
    random = np.random.default_rng(ord(name))
    if name in INDEXES:
        return random.integers(-4 if name == "i" else 0, 4, shape)
    array = sample(*shape, dtype=bool if name in MASKS else dtype, seed=ord(name))
    if name == "s" and array.dtype != bool:
        array += 4 * np.eye(len(array), dtype=dtype)
    if name == "p" and array.dtype.kind in "fc":
        array = random.uniform(0.1, 0.9, shape).astype(dtype)
    return array if shape else array[()]


def _spoiled(name):
    array = make_input(name)
    return with_nan(array) if name in NUMBERS and array.ndim else array


def _swapped(name):
    array = make_input(name)
    return array.astype(array.dtype.newbyteorder())


DTYPES = ("float64", "float32", "float16", "complex128", "int16", "uint8", "bool")
VARIANTS = {
    **{dtype: functools.partial(make_input, dtype=dtype) for dtype in DTYPES},
    "nan": _spoiled,
    "no_rows": functools.partial(make_input, sizes=SIZES | {"rows": 0}),
    "no_columns": functools.partial(make_input, sizes=SIZES | {"columns": 0}),
    "fortran": lambda name: make_input(name).copy(order="F"),
    "swapped": _swapped,
    "dynamic": make_input,  # Compiled for any number of rows and columns.
}


@dataclass(frozen=True)
class Row:
    text: str
    exceptions: frozenset

    @functools.cached_property
    def names(self):
        """The variables that it reads."""
        found = [node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)]
        return [name for name in INPUTS if name in found]

    @functools.cached_property
    def function(self):
        body = ast.parse(self.text).body
        lines = list(map(ast.unparse, body))
        if isinstance(body[-1], ast.Expr):
            lines[-1] = f"return {lines[-1]}"
        source = f"def row({', '.join(self.names)}):\n" + "".join(f"    {x}\n" for x in lines)
        # As a notebook does for a cell, so that the function has a source.
        file, scope = f"<row {self.text}>", {"np": np, "__name__": __name__}
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), scope)
        return scope["row"]

    @property
    def dynamic_axes(self):
        return {
            name: {axis: size for axis, size in enumerate(INPUTS[name]) if size in SIZES}
            for name in self.names
        }

    def mentions(self):
        """What it uses: NumPy's objects, and the names of methods and attributes."""
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Attribute):
                text = ast.unparse(node)
                yield eval(text) if re.fullmatch(r"np(\.\w+)+", text) else node.attr


_ALTERNATIVE = r'(?:"[^"]*"|[^,])+'


def read_rows():
    for path in sorted((Path(__file__).parent / "libraries" / "table").glob("*.txt")):
        for line in path.read_text().splitlines():
            code, _, comment = line.partition("#")
            parts = re.split(r"\{(.*?)\}", code.strip())
            choices = [
                re.findall(_ALTERNATIVE, part) if at % 2 else [part]
                for at, part in enumerate(parts)
            ]
            for chosen in itertools.product(*choices) if code else ():
                yield Row("".join(chosen), frozenset(comment.split()[1:]))
