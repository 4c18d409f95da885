"""Writes the header of an exported function, for C99 and C++."""

from __future__ import annotations

import re
import reprlib
import textwrap
from collections.abc import Iterable, Iterator

from numfuse.backends.c import platforms
from numfuse.backends.c.emission import BAD_ARGUMENT, RESULT_TOO_LARGE, Exported
from numfuse.backends.c.interface import Interface, Parameter, ParameterKind
from numfuse.backends.c.objects import Needs
from numfuse.backends.c.workspace import is_modest
from numfuse.backends.codegen.storage import OUT_OF_MEMORY
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.standalone import Standalone
from numfuse.ir.types import DType, kind_of

_WIDTH = 96
_FLOATS = {2: "uint16_t", 4: "float", 8: "double"}
_COMPLEX = """\
#ifndef NUMFUSE_COMPLEX_TYPES
#define NUMFUSE_COMPLEX_TYPES
#ifdef __cplusplus
extern "C++" {
#include <complex>
}
typedef std::complex<float> numfuse_complex64;
typedef std::complex<double> numfuse_complex128;
#else
typedef float _Complex numfuse_complex64;
typedef double _Complex numfuse_complex128;
#endif
#endif"""
# Where two characters would end a comment, start one, or make a trigraph.
_HAZARD = re.compile(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)")


def c_type(dtype: DType) -> str:
    match kind_of(dtype):
        case "b":
            return "bool"
        case "f":
            return _FLOATS[dtype.itemsize]
        case "c":
            return f"numfuse_{dtype.name}"
    return f"{dtype.name}_t"


def _comment(lines: Iterable[str]) -> str:
    def safe(line: str) -> str:
        visible = "".join(
            letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line
        )
        return f" * {_HAZARD.sub(' ', visible)}".rstrip()

    return "\n".join(["/*", *map(safe, lines), " */"])


def _paragraph(text: str) -> list[str]:
    return ["", *textwrap.wrap(text, _WIDTH)]


def _declaration(parameter: Parameter) -> str:
    element = c_type(parameter.value.dtype)
    return {
        ParameterKind.READ: f"const {element} *",
        ParameterKind.WRITTEN: f"{element} *",
        ParameterKind.RESULT: f"{element} *",
        ParameterKind.CAPACITY: "int64_t ",
        ParameterKind.SHAPE: "int64_t *",
    }.get(parameter.kind, f"{element} ") + parameter.name


def _prototype(head: str, declarations: list[str]) -> str:
    line = f"{head}({', '.join(declarations)});"
    return line if len(line) <= _WIDTH else f"{head}(\n    " + ",\n    ".join(declarations) + ");"


def _shape(interface: Interface, shape: Shape) -> str:
    name = interface.size_names.__getitem__
    sizes = (dims.render(size, name) if interface.is_known((size,)) else "?" for size in shape)
    return f"[{', '.join(sizes)}]"


def _description(program: Exported, parameter: Parameter) -> str:
    interface, value = program.interface, parameter.value
    if parameter.kind is ParameterKind.SIZE:
        return "in      int64, the length of a dynamic axis"
    if parameter.kind is ParameterKind.CAPACITY:
        return "in      int64, how many elements there is room for"
    if parameter.kind is ParameterKind.SHAPE:
        return f"out     int64[{value.ndim}], the shape of the result"
    direction = {ParameterKind.WRITTEN: "in, out", ParameterKind.RESULT: "out"}.get(
        parameter.kind, "in"
    )
    text = f"{direction:8}{value.dtype.name}"
    text += "" if parameter.kind is ParameterKind.NUMBER else _shape(interface, value.shape)
    if not interface.is_known(value.shape):
        if (bound := program.bounds.shape(value.shape)) and is_modest(bound, 1):
            text += f", at most {_shape(interface, bound)}"
    if value.dtype.itemsize == 2 and kind_of(value.dtype) == "f":
        text += ", as bits"
    return text if parameter.spelling == parameter.name else f"{text}: {parameter.spelling}"


def _about_call(standalone: Standalone, program: Exported, size: str) -> Iterator[str]:
    interface = program.interface
    if standalone.doc:
        yield from [*standalone.doc.expandtabs().splitlines(), ""]
    rows = {item.name: _description(program, item) for item in interface.parameters}
    rows[interface.workspace] = f"{size} bytes of scratch memory"
    width = max(map(len, rows))
    yield from (f"{name:{width}}  {text}" for name, text in rows.items())
    if standalone.fixed:
        values = (f"{name} = {reprlib.repr(value)}" for name, value in standalone.fixed.items())
        yield from _paragraph(f"These arguments are compiled in: {', '.join(values)}.")
    yield from _paragraph(
        f"Returns 0 for success, or else a status for {interface.name}_error. After a failed "
        "check, arguments hold what NumPy would have left in them, and results are unspecified."
    )
    if any(item.kind is ParameterKind.CAPACITY for item in interface.parameters):
        yield from _paragraph(
            f"If a result does not fit, the status is {interface.prefix}_RESULT_TOO_LARGE and its "
            "shape says how much room it needs. Shapes that were not reached are zeros. Restore "
            "any written arguments before calling again."
        )
    yield from _paragraph(
        "Arrays are in C order, and aligned as their elements. What is written may overlap nothing "
        "else. The workspace needs no alignment, and keeps nothing between calls. Calls that run "
        "at the same time each need their own."
    )


def _about_object(program: Exported, needs: Needs) -> Iterator[str]:
    target, name = program.frame.options.target, program.interface.name
    yield f"{name}.h: generated by numfuse, for {target.triple} ({platforms.cpu_name(target)})."
    yield ""
    optional = {"pthreads": needs.pthreads, "LAPACK": needs.lapack}
    libraries = ["libc", "libm", *(name for name, is_needed in optional.items() if is_needed)]
    flags = " ".join(platforms.link_flags(target, needs.pthreads, bool(needs.lapack)))
    yield f"Needs:    {', '.join(libraries)}. Link with: {name}.o {flags}"
    if needs.lapack:
        yield f"          It calls {', '.join(needs.lapack)}, with 32-bit integers."
    if needs.pthreads:
        yield f"Threads:  up to {program.threads}, which start on first use and last until exit."
    else:
        yield "Threads:  only the caller's."
    if needs.heap:
        yield "Memory:   it allocates some temporaries, and frees them before it returns."
    else:
        yield "Memory:   it allocates nothing."


def header_text(
    standalone: Standalone, program: Exported, needs: Needs, workspace_bytes: int | None
) -> str:
    interface = program.interface
    name, prefix, guard = interface.name, interface.prefix, f"NUMFUSE_{interface.name}_H"
    sizes = list(map(_declaration, interface.sizes))
    size = f"{name}_workspace_bytes({', '.join(interface.size_names.values())})"
    macros = {
        "WORKSPACE_BYTES": workspace_bytes,
        "BAD_ARGUMENT": BAD_ARGUMENT,
        "OUT_OF_MEMORY": OUT_OF_MEMORY,
        "RESULT_TOO_LARGE": RESULT_TOO_LARGE,
    }
    has_complex = any(item.value.dtype.kind == "c" for item in interface.parameters)
    declarations = [*map(_declaration, interface.parameters), f"void *{interface.workspace}"]
    sections = [
        _comment(_about_object(program, needs)),
        f"#ifndef {guard}\n#define {guard}",
        "\n".join(f"#include <{file}.h>" for file in ("stdbool", "stddef", "stdint")),
        *([_COMPLEX] if has_complex else []),
        "\n".join(f"#define {prefix}_{key} {value}" for key, value in macros.items() if value),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        _comment(_about_call(standalone, program, size if sizes else f"{prefix}_WORKSPACE_BYTES"))
        + f"\n{_prototype(f'int {name}', declarations)}",
        "/* The size of the workspace, or SIZE_MAX if the sizes are impossible. */\n"
        + _prototype(f"size_t {name}_workspace_bytes", sizes or ["void"]),
        "/* The message for a status: a constant, never null. */\n"
        f"const char *{name}_error(int code);",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]
    return "\n\n".join(sections) + "\n"
