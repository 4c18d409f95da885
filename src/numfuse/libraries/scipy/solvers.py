"""Names the solvers of `scipy.integrate` and `scipy.optimize`, whose lowerings load on demand."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from numfuse.frontend.origins import cover
from numfuse.frontend.values.lowerings import implements_once_imported

# By SciPy's module, and then by the module of `solving` that has their namesakes.
_TOPICS = {
    "scipy.integrate": {
        "initial_values": "solve_ivp odeint",
        "integrals": "quad",
        "samples": "fixed_quad romb",
    },
    "scipy.optimize": {
        "zeros": "brentq newton",
        "systems": "root fsolve minimize least_squares curve_fit",
    },
}


def _loaded(topic: str) -> Any:
    return importlib.import_module(f"{__package__}.solving.{topic}")


def _lower(module: str, name: str, topic: str, /, *args: Any, **kwargs: Any) -> Any:
    return _loaded("calls").lower(module, name, getattr(_loaded(topic), name), args, kwargs)


for _module, _topics in _TOPICS.items():
    for _topic, _names in _topics.items():
        for _name in _names.split():  # What is traced may all be in a callback's closure.
            _lowering = functools.partial(_lower, _module, _name, _topic)
            vars(_lowering)["takes_mixed"] = _topic in ("initial_values", "integrals", "zeros")
            implements_once_imported(_module, _name, creates=True)(_lowering)

cover("scipy._lib", "_RichResult")
cover("scipy.optimize", "OptimizeResult", "RootResults", "Bounds")
cover("scipy.integrate", "OdeResult", "OdeSolution")


@implements_once_imported("scipy.integrate", "OdeSolution.__call__", creates=True)
def _dense_output(self: Any, t: Any) -> Any:
    return _loaded("dense_output").evaluate(self, t)
