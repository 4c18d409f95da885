"""The primitives, a family a folder.

A folder's `__init__.py` defines its primitives, with their types, traits, reference
implementations and, if they fuse, their elements (see `fusible`).

Its `rules.py` enters them in the tables of `tables`. Rules emit operations of any family
through `build`, which imports the primitives, and that is why they are not methods.

Importing this package fills the tables.
"""

import importlib.util
import pkgutil

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    if _family.ispkg and importlib.util.find_spec(f"{_family.name}.rules"):
        importlib.import_module(f"{_family.name}.rules")
