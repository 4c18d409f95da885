"""The way in: reads a module's function, all of whose operations have rules."""

from __future__ import annotations

import importlib
import pkgutil

from numfuse.errors import CaptureError
from numfuse.stablehlo import importing
from numfuse.stablehlo.importing.parsing import parse
from numfuse.stablehlo.importing.program import ParsedBlock
from numfuse.stablehlo.importing.translation import RULES, title

for _module in pkgutil.iter_modules(importing.__path__):  # Each registers its rules.
    importlib.import_module(f"{importing.__name__}.{_module.name}")


def read(source: str | bytes, entry: str, file: str) -> ParsedBlock:
    function = parse(source, entry, file)
    for operation in function.walk():
        if operation.name not in RULES:
            raise CaptureError(
                f"{title(operation)} is not supported",
                operation.location,
                "lower the program for one CPU device, without callbacks",
            )
    return function
