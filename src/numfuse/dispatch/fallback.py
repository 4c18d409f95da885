"""Runs a whole call in Python, when it cannot be compiled exactly."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from numfuse.backends import registry
from numfuse.dispatch.options import Options
from numfuse.dispatch.settings import disable_jit
from numfuse.errors import CaptureError, HostCallWarning, warn_at
from numfuse.frontend.boundary.misses import Miss
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.ir.devices import DeviceArray


class Fallback:
    """The plain function behind a compiled one, and the calls that are known to need it."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function = function
        self._options = options
        self._misses: dict[Hashable, list[Miss]] = {}
        self._warned = False

    def suits(self, flat: FlatInputs) -> bool:
        """Whether the call is one on the host. A device or a mesh needs one whole graph."""
        is_resident = any(isinstance(item, DeviceArray) for item in flat.items)
        return not is_resident and registry.is_host(self._options.backend)

    def remember(self, key: Hashable, miss: Miss) -> None:
        miss.__traceback__ = miss.__context__ = None  # Their frames hold the arguments.
        self._misses[key] = [miss, *self._misses.get(key, ())]

    def known(self, key: Hashable, flat: FlatInputs) -> CaptureError | None:
        """The refusal that capturing this call would end in, if one like it has been tried."""
        misses = self._misses.get(key, ()) if self._misses else ()
        return next((miss.refusal for miss in misses if miss.matches(flat)), None)

    def run(self, refusal: CaptureError, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """The first such call warns of the refusal. Under `strict=True`, each raises it."""
        where, hint = refusal.where, refusal.hint
        if self._options.strict:
            raise CaptureError(refusal.message, where, f"{hint}, or drop `strict=True`")
        if not self._warned:
            self._warned = True
            name = getattr(self._function, "__name__", "the function")
            message = f"`{name}` runs in Python, because {refusal.message}. To compile it, {hint}"
            warn_at(where, message, HostCallWarning)
        with disable_jit():  # The compiled functions that it calls are part of it.
            return self._function(*args, **kwargs)
