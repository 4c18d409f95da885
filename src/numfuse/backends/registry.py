"""Back ends by name: numfuse's own, and those that other packages register."""

from __future__ import annotations

import pkgutil

from numfuse.backends.protocol import Backend

GROUP = "numfuse.backends"
# Each is imported when it is first asked for: LLVM and the devices' libraries are slow to load.
BUILT_IN = {
    "cpu": "numfuse.backends.cpu.backend:CPU",
    "reference": "numfuse.backends.reference:Reference",
    "xla": "numfuse.backends.xla.backend:XLA",
    "iree": "numfuse.backends.iree.backend:IREE",
    "cuda": "numfuse.backends.cuda.backend:CUDA",
}
# Who writes each stage for a function whose own back end does not.
STAGES = {
    **dict.fromkeys(("loops", "llvm", "asm"), "cpu"),
    **dict.fromkeys(("hlo", "optimized_hlo"), "xla"),
    "linalg": "iree",
    "ptx": "cuda",
}


def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points  # It is slow to import.

    return {point.name: point.value for point in entry_points(group=GROUP)}


def names() -> list[str]:
    return list({**BUILT_IN, **_registered()})


def home(name: object) -> str:
    """Where the class of the back end with this name is, as `module:attribute`."""
    if isinstance(name, str) and name in BUILT_IN:
        return BUILT_IN[name]
    if name in names():
        return _registered()[str(name)]
    known = ", ".join(map(repr, names()))
    raise ValueError(f"unknown backend {name!r}: use one of {known}, or a Backend object")


def chosen(choice: str | Backend, fast_math: bool = False) -> Backend:
    if isinstance(choice, Backend) and not isinstance(choice, type):
        return choice
    backend: Backend = pkgutil.resolve_name(home(choice))(fast_math=fast_math)
    return backend


def is_host(backend: Backend) -> bool:
    """Whether it stands for the machine that Python runs on, and not for a device."""
    cls = type(backend)
    return f"{cls.__module__}:{cls.__name__}" in (BUILT_IN["cpu"], BUILT_IN["reference"])
