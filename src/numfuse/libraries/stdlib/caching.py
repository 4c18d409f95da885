"""`functools.cache`, and `lru_cache` with no bound, as a dict of the results."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from numfuse.frontend.trace import current
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.libraries.stdlib.polyfills.memos import Memoised


@implements(functools.cache, creates=True)
def _cache(function: Any, /) -> Any:
    if type(function) is not FunctionType:
        raise Unlowered
    return current().call(Memoised, function)


@implements(functools.lru_cache, creates=True)
def _lru_cache(maxsize: Any = 128, typed: Any = False) -> Any:
    if maxsize is not None or typed is not False:
        raise Unlowered
    return functools.cache
