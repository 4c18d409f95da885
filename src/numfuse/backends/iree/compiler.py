"""Runs `iree-compile`. It is a process of its own, so whatever befalls it is only a refusal."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence

from iree.compiler.tools.binaries import find_tool

from numfuse.backends.iree import operations
from numfuse.errors import Unsupported
from numfuse.ir.graph import Graph
from numfuse.ir.location import Location
from numfuse.ir.standalone import Standalone
from numfuse.stablehlo.exporting.module import lower, standalone_text

_ALWAYS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    # The passes have folded and hoisted what is worth it, and these are slow.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    # Its scheduler crashes on many structured loops, and on none that are plain branches.
    "--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))",
    # Otherwise it runs work in waves, and may put a write in place before a read of the old value.
    "--iree-stream-partitioning-favor=debug",
    "--mlir-print-op-on-diagnostic=false",
)
_FOR_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-skip-intermediate-roundings=false",
)
# IREE's portable format for the CPU has few of these, so such a program uses the system's libm.
_NEEDS_LIBM = re.compile(
    r"stablehlo\.(?:(?:sine|cosine|tan|tanh|atan2|power|remainder|log_plus_one|"
    r"exponential_minus_one) .*f64>|.*complex<)"
)
_ERROR = re.compile(r"^(?:(.*?):(\d+):\d+: )?.*?error: (.{1,200})", re.MULTILINE)


class Compiler:
    def __init__(self, target: str, flags: Sequence[str], fast_math: bool) -> None:
        self.target, self._flags = target, flags
        self.lowering_target = operations.target(fast_math)

    def _command(self, text: str, *more: str) -> list[str]:
        own: Sequence[str] = [f"--iree-hal-target-device={self.target}"]
        if self.target == "llvm-cpu":
            is_embedded = "false" if _NEEDS_LIBM.search(text) else "true"
            own = [*_FOR_CPU, f"--iree-llvmcpu-link-embedded={is_embedded}"]
        flags = {flag.partition("=")[0]: flag for flag in (*_ALWAYS, *own, *self._flags, *more)}
        return [find_tool("iree-compile"), "-", *flags.values()]

    def _run(self, text: str, *more: str) -> bytes:
        command = self._command(text, *more)
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode:
            raise _refusal(done.stderr.decode(errors="replace"))
        return done.stdout

    def compile(self, text: str) -> bytes:
        return self._run(text)

    def exported(self, function: Standalone) -> bytes:
        return self._run(standalone_text(function, self.lowering_target))

    def linalg(self, graph: Graph) -> str:
        return self._run(lower(graph, self.lowering_target, {}).text, "--compile-to=input").decode()


def _refusal(report: str) -> Exception:
    if report.startswith("iree-compile: "):  # It rejects its command line.
        return ValueError(report.partition("\n")[0])
    hint = 'use `backend="cpu"` for this function'
    if not (match := _ERROR.search(report)):
        return Unsupported("IREE's compiler crashes on this function", hint=hint)
    file, line, message = match.groups()
    where = Location(file, int(line), "main") if file and file != "<stdin>" else None
    if "link" in message:
        hint = "install a linker such as `ld`, which IREE needs for this program's maths functions"
    return Unsupported(f"IREE cannot compile this: {message}", where, hint)
