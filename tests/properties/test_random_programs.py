"""Random programs give NumPy's results on every back end, unless they are refused.

A refused program is skipped, and `conftest.py` fails the run if there are too many of those.
For a longer run, set NUMFUSE_TEST_SEEDS to a range such as 1000:2000.
"""

import os

import pytest
from properties.array_programs import array_program
from properties.cases import Verified, fault, other_processors, shrink
from properties.control_programs import control_program, mixed_program, view_program
from properties.failing_programs import failing_loop_program, failing_program
from properties.loop_programs import loop_program
from properties.strided_programs import strided_program
from properties.transform_programs import differentiated_program, mapped_program

import numfuse as nf
from numfuse.backends.codegen import repacking, tiling
from numfuse.loops.lowering import concatenations

SEEDS = range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:24").split(":")))
GENERATORS = [array_program, control_program, loop_program, mixed_program, view_program]
GENERATORS += [failing_program, failing_loop_program]


def treat_small_as_large(monkeypatch):
    """Lower the sizes from which arrays are tiled, threaded, cut into pieces and repacked."""
    for module, name, value in [
        (tiling, "PARALLEL_WORK", 64),
        (tiling, "TASK_WORK", 32),
        (tiling, "_ROW_BLOCK", 24),
        (concatenations, "_FEWEST_ELEMENTS", 2),
        (repacking, "_FEWEST_READS", 2),
    ]:
        monkeypatch.setattr(module, name, value)


def backends(seed):
    """The interpreter and this processor, and for every third seed one of the others in turn."""
    if os.environ.get("NUMFUSE_TEST_BACKEND"):
        return [(os.environ["NUMFUSE_TEST_BACKEND"], "reference")]
    others = list(other_processors().items())
    extra = [] if seed % 3 else [others[seed // 3 % len(others)]]
    return [("reference", Verified()), ("cpu", "cpu"), *extra]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
@pytest.mark.parametrize("generate", [differentiated_program, mapped_program])
def test_a_transform_agrees_with_its_definition(generate, seed, monkeypatch):
    test_a_random_program_agrees_with_numpy(generate, seed, monkeypatch)


@pytest.mark.parametrize("seed", SEEDS[1 : len(SEEDS) // 4])  # The first is a long program.
def test_a_program_on_views_agrees_with_numpy(seed, monkeypatch):
    test_a_random_program_agrees_with_numpy(strided_program, seed, monkeypatch)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", GENERATORS)
def test_a_random_program_agrees_with_numpy(generate, seed, monkeypatch):
    if seed % 2:
        treat_small_as_large(monkeypatch)
    case = generate(seed)
    for name, backend in backends(seed):
        error = fault(case, backend)
        if isinstance(error, nf.CaptureError):
            pytest.skip(f"refused: {error}")
        if error:
            small = shrink(case, backend)
            raise AssertionError(f"differs on {name}:\n{small}") from fault(small, backend)
