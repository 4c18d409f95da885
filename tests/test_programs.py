"""Whole programs from many fields, written with no thought for a compiler."""

import copy

import numpy as np
import pytest
from harness import assert_same
from programs import first, fourth, second, third

import numfuse as nf

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
MODULES = (first, second, third, fourth)


def cases(name):
    return [
        pytest.param(case, marks=() if module is first else pytest.mark.thorough)
        for module in MODULES
        for case in getattr(module, name)
    ]


@pytest.mark.parametrize("case", [*cases("CASES"), *cases("GRAD_CASES")])
def test_result_and_changes(case):
    function, want_args = case()
    got_args = copy.deepcopy(want_args)
    got, want = nf.jit(function)(*got_args), function(*want_args)
    assert_same((got, got_args), (want, want_args), is_whole_program=True)


@pytest.mark.parametrize("case", cases("GRAD_CASES"))
def test_gradient(case):
    function, (x, *rest) = case()
    step = 1e-6 * np.random.default_rng(0).standard_normal(x.shape)
    slope = np.sum(nf.grad(function)(x, *rest) * step)
    assert slope == pytest.approx((function(x + step, *rest) - function(x - step, *rest)) / 2, 1e-4)
