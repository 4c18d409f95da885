"""`scipy.sparse` and its solvers. A matrix is a model: see `frontend.python.models`."""

from __future__ import annotations

import importlib
from typing import Any

from numfuse.frontend.python.models import ADOPTERS
from numfuse.libraries.scipy.lazy import implements_lazily

IS_LAZY = True
_CLASSES = "csr_array csc_array coo_array csr_matrix csc_matrix coo_matrix"
_MAKERS = f"""
    {_CLASSES} block_array block_diag bmat diags diags_array eye eye_array hstack identity issparse
    kron spdiags vstack
"""

implements_lazily("scipy.sparse", _MAKERS, f"{__name__}.constructors", True)
implements_lazily(
    "scipy.sparse.linalg", "LinearOperator aslinearoperator cg gmres", f"{__name__}.iterative", True
)
implements_lazily(
    "scipy.sparse.linalg", "spsolve spilu splu factorized", f"{__name__}.direct", True
)


def _adopter(home: str) -> Any:
    return lambda item: importlib.import_module(f"{__name__}.{home}").adopt(item)


for _name in f"{_CLASSES} dia_array dia_matrix".split():
    ADOPTERS[_name] = "scipy.sparse.", _adopter("matrices")
ADOPTERS["SuperLU"] = "", _adopter("direct")
