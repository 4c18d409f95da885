"""Random programs with graph breaks leave everything as plain Python does.

NUMFUSE_TEST_SEEDS sets the length of the run, as in `test_random_programs.py`.
"""

import pytest
from properties.cases import fault, shrink
from properties.open_programs import open_program
from properties.test_random_programs import SEEDS

from numfuse.dispatch.breaks import heat, payoff

BATCH = 4


def has_region(fast):
    """Whether one of the program's random statements has run as compiled code."""
    own = fast._policy.drivers.split(fast.__wrapped__)
    start = next(one.lineno for one in own.anatomy.tree.body if getattr(one, "name", "") == "bump")
    return any(
        site.is_native and site.statements[0].lineno > start for site in own.regions.values()
    )


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    # These programs are too small to pay, so every region is compiled, at its second run.
    monkeypatch.setattr(heat, "_HOT", 0)
    monkeypatch.setattr(payoff, "check", lambda *args, **kwargs: 0.0)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", [26, 110, 126])
def test_neither_an_exception_nor_a_refusal_keeps_a_drivers_variables(seed):
    open_program(seed).compare("reference")


@pytest.mark.parametrize("first", SEEDS[:: 3 * BATCH])
def test_a_random_program_with_breaks_agrees_with_python(first):
    compiled = 0
    for seed in range(first // 3, first // 3 + BATCH):
        case, backend = open_program(seed), "reference" if (seed + 1) % BATCH else "cpu"
        try:
            compiled += has_region(case.compare(backend))
        except Exception:
            small = shrink(case, backend)
            raise AssertionError(f"seed {seed} differs:\n{small}") from fault(small, backend)
    assert compiled >= BATCH / 2, "too few programs have a compiled region"
