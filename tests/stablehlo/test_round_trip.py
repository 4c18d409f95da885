"""Export followed by import changes no result of the random programs.

For a longer run, set NUMFUSE_TEST_SEEDS to a range such as 1000:2000.
"""

import os
import re

import numpy as np
import pytest
from harness import assert_same
from properties.array_programs import array_program
from properties.cases import Verified, fault, shrink
from properties.control_programs import control_program
from properties.loop_programs import loop_program
from properties.transform_programs import differentiated_program, mapped_program
from scipy.special import erf

import numfuse as nf
from numfuse.backends.portable.runner import Runner
from numfuse.stablehlo.exporting.lowering import Consumer

SEEDS = range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:16").split(":")))
GENERATORS = [array_program, control_program, loop_program, differentiated_program, mapped_program]


class RoundTrip:
    """A back end that exports a graph, and runs the import of that text on another one."""

    lowering_target = Consumer()
    fetch = staticmethod(np.asarray)

    def __init__(self, backend):
        self.backend = backend

    def compile(self, graph):
        return Runner(graph, self)

    def as_text(self, graph, stage):
        raise ValueError(stage)

    def load(self, module):
        imported = nf.jit(nf.from_stablehlo(module.text), backend=self.backend, strict=True)

        def run(inputs):
            results = imported(*inputs)
            return results if isinstance(results, tuple) else [results]

        return run


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.thorough if seed else ()) for seed in SEEDS]
)
@pytest.mark.parametrize("generate", GENERATORS)
def test_a_random_program_agrees_with_numpy(generate, seed):
    case, backend = generate(seed), RoundTrip(Verified() if seed % 2 else "cpu")
    if error := fault(case, backend):
        if isinstance(error, nf.CaptureError) and "stablehlo." not in error.message:
            pytest.skip(f"refused before import: {error.message}")
        small = shrink(case, backend)
        raise AssertionError(f"differs:\n{small}") from fault(small, backend)


def layer(x, weights, rows):
    hidden = np.tanh(x @ weights)
    hidden[:, 0] = np.cumsum(hidden[:, 1])
    total = np.zeros(hidden.shape[1])
    for row in hidden:
        total = total / 2 + row if row[0] > 0 else total - row
    spread = np.concatenate([x, x[::-1] * 2])[::2].reshape(-1)
    return np.sort(hidden, 0), total, hidden[:, rows].argmax(1), spread, weights[rows].sum()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_exported_interface_with_a_batch_axis(is_dynamic):
    rng, rows = np.random.default_rng(0), np.array([2, 0])
    weights, axes = rng.normal(size=(3, 4)), {0: "batch"}
    text = (
        nf.jit(layer, dynamic_axes={"x": axes})
        .lower(np.ones((5, 3)), weights, rows)
        .as_text("stablehlo")
    )
    assert "tensor<?x3xf64>" in text
    imported = nf.jit(nf.from_stablehlo(text), dynamic_axes={"arg0": axes} if is_dynamic else {})
    for batch in (1, 6):
        x = rng.normal(size=(batch, 3))
        *results, status = imported(x, weights, rows)
        assert_same(tuple(results), layer(x, weights, rows))
        assert status == 0
    assert imported(x, weights, rows + 2)[-1] != 0  # An index is out of range.
    assert imported.cache_info().compiles == (1 if is_dynamic else 2)


OWN_OPERATIONS = {
    np.exp: "exponential",
    np.expm1: "exponential_minus_one",
    np.log: "log",
    np.log1p: "log_plus_one",
    np.sin: "sine",
    np.cos: "cosine",
    np.tan: "tan",
    np.tanh: "tanh",
    np.cbrt: "cbrt",
    np.power: "power",
    np.arctan2: "atan2",
    np.fmod: "remainder",
    np.maximum: "maximum",
}


@pytest.mark.parametrize("function", OWN_OPERATIONS, ids=lambda function: function.__name__)
def test_a_function_that_the_standard_has_is_not_decomposed(function):
    lowered = nf.jit(lambda *xs: function(*xs)).lower(*(np.ones(3) for _ in range(function.nin)))
    found = re.findall(r"= stablehlo\.(\w+)", lowered.as_text("stablehlo"))
    assert found == [OWN_OPERATIONS[function]]


@pytest.mark.parametrize("function", [erf, np.arcsin, np.arctan, np.cosh, np.exp2])
def test_a_decomposed_function_keeps_its_slope(function):
    x = np.array([0, 0.3, -0.6])
    imported = nf.from_stablehlo(nf.jit(lambda x: function(x)).lower(x).as_text("stablehlo"))
    found, wanted = (nf.grad(lambda x, f=f: f(x).sum())(x) for f in (imported, function))
    np.testing.assert_allclose(found, wanted, rtol=1e-13)
