"""The primitives, a family a folder.

A folder's `__init__.py` defines its primitives, with their types, traits and reference
implementations. Its `rules.py` enters them in the tables of `tables`. Rules emit operations of any
family through `build`, which imports the primitives, and that is why they are not methods.

Importing this package fills the tables.
"""

import numfuse.ops.collectives.rules
import numfuse.ops.elementwise.functions
import numfuse.ops.elementwise.rules
import numfuse.ops.factorisations.rules
import numfuse.ops.fourier.rules
import numfuse.ops.indexing.rules
import numfuse.ops.partition.rules
import numfuse.ops.reductions.rules
import numfuse.ops.routines.rules
import numfuse.ops.views.rules  # noqa: F401
