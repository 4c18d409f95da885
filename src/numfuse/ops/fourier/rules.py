"""Rules for the Fourier transform, which is linear, and whose matrix is symmetric."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.fourier import Fourier
from numfuse.ops.tables import JVP, TRANSPOSE
from numfuse.ops.tools import linear_jvp

JVP.register(Fourier)(linear_jvp)


def _weighted(op: Fourier, spectrum: Value, weight: float) -> Value:
    """Conjugates half a spectrum, and scales the frequencies that stand for their mirror too."""
    frequency = build.iota(spectrum.shape, spectrum.ndim - 1)
    is_paired = build.apply(
        "bitwise_and",
        build.apply("greater", frequency, 0),
        build.apply("less", build.multiply(frequency, 2), op.length),
    )
    spectrum = build.apply("conjugate", spectrum)
    return build.select(is_paired, build.multiply(spectrum, weight), spectrum)


@TRANSPOSE.register(Fourier)
def _fourier_transpose(op: Fourier, operands: Sequence[Cotangent], cotangent: Value) -> None:
    if op.name == "rfft":
        term = dataclasses.replace(op, name="irfft")(_weighted(op, cotangent, 0.5))
    elif op.name == "irfft":
        term = _weighted(op, dataclasses.replace(op, name="rfft")(cotangent), 2)
    else:
        term = op(cotangent)
    operands[0].add(term)
