"""NumPy's functions in terms of primitives, a file per topic. Importing it fills the table."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
