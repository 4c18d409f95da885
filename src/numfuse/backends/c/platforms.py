"""The systems and processors that a function can be exported for."""

from __future__ import annotations

import dataclasses
import re

from numfuse.backends.codegen.llvm.target import LEVELS, Target, host
from numfuse.errors import CaptureError

# By their names for `-march`. The first is the default: for x86-64, the level that NumPy needs.
CPUS = {
    "x86_64": {
        "x86-64-v2": LEVELS["sse4"],
        "x86-64-v3": LEVELS["avx2"],
        "x86-64-v4": LEVELS["avx512"],
    },
    "aarch64": {"armv8-a": LEVELS["neon"]},
}
_FAMILIES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_LINUX = re.compile(r"(?:[a-z_]+-)?linux(?:-(gnu|musl|android\d*))?")
_APPLE = re.compile(r"apple-(darwin|macosx?)(\d+(?:\.\d+){0,2})?")
_OLDEST_MACOS = "macosx11.0"  # Apple's linker warns of an object that names no version.


class ExportError(CaptureError, ValueError):
    """An export was asked for with a name or an option that cannot work."""


def _parsed(triple: str) -> tuple[str, str] | None:
    """The processor family, and the rest of the triple in full."""
    machine, _, system = triple.partition("-")
    if machine not in _FAMILIES:
        return None
    if match := _LINUX.fullmatch(system):
        return _FAMILIES[machine], f"unknown-linux-{match[1] or 'gnu'}"
    if match := _APPLE.fullmatch(system):
        return _FAMILIES[machine], system if match[2] else f"apple-{_OLDEST_MACOS}"
    return None


def family(target: Target) -> str:
    return "aarch64" if target.is_arm else "x86_64"


def is_apple(target: Target) -> bool:
    return "-apple-" in target.triple


def is_native(target: Target) -> bool:
    """Whether this machine's own tools build for the target."""
    if family(target) != family(host()):
        return False
    return (
        is_apple(host()) if is_apple(target) else _parsed(target.triple) == _parsed(host().triple)
    )


def cpu_name(target: Target) -> str:
    levels = CPUS[family(target)].items()
    return next((name for name, level in levels if level.features == target.features), target.cpu)


def find_target(triple: str | None, cpu: str | None) -> Target:
    triple = host().triple if triple is None else triple
    if not (isinstance(triple, str) and (parts := _parsed(triple))):
        raise ExportError(
            f"there is no target {triple!r}",
            hint="use x86_64 or aarch64, followed by -linux-gnu, -linux-musl, -linux-android or "
            "-apple-darwin",
        )
    levels = dict(CPUS[parts[0]])
    if parts[0] == family(host()):
        levels["native"] = host()
    if cpu not in (None, *levels):
        raise ExportError(
            f"there is no CPU level {cpu!r} for {triple}", hint=f"use one of {', '.join(levels)}"
        )
    return dataclasses.replace(levels[cpu or next(iter(levels))], triple="-".join(parts))


def link_flags(target: Target, pthreads: bool, lapack: bool) -> list[str]:
    algebra = ["-framework", "Accelerate"] if is_apple(target) else ["-llapack", "-lblas"]
    return [*(algebra if lapack else []), *(["-pthread"] if pthreads else []), "-lm"]
