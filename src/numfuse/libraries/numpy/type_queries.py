"""Questions about types, which a stand-in answers as well as the run-time value would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.lowerings import implements
from numfuse.libraries.numpy.operands import example


def _ask(query: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return query(*example(args), **{name: example(item) for name, item in keywords.items()})


for _query in (
    *(np.result_type, np.can_cast, np.common_type, np.promote_types, np.issubdtype),
    *(np.isscalar, np.iscomplexobj, np.isrealobj, np.iterable, np.finfo, np.iinfo),
):
    implements(_query)(functools.partial(_ask, _query))
