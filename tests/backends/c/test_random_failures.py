"""Random programs that fail at random places leave an export's arguments as NumPy does."""

import numpy as np
import pytest
from backends.c.callers import exported, with_sizes
from harness import assert_same, duplicate
from properties.array_programs import templates
from properties.control_programs import Generator
from properties.failing_programs import FAULTS, failing_loop_program
from properties.test_random_programs import SEEDS, treat_small_as_large

pytestmark = [pytest.mark.system, pytest.mark.thorough]


class ArrayGenerator(Generator):
    """An export cannot change attributes or lists."""

    grammar = Generator.grammar | {
        "fault": [fault for fault in FAULTS if "state" not in fault],
        "change": templates("""
            new = {vector} % 7 | {fault} | {vector_name}[:] = new ; a, b = b, a | {fault}
            new = a.copy() | new[{index}] = 1 | {fault} | a[:] = new
            a[:], b[:] = (b + 1) % 7, a.copy() | {fault} ; p[...] = {matrix} % 7 | {fault}
        """),
    }

    def statement(self, depth):
        (kind,) = self.choose.choices(["change", "fault", None], [3, 1 + depth, 7])
        return self.expand(kind).split(" | ") if kind else super().statement(depth)


def failing_array_program(seed):
    return ArrayGenerator(seed).case()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", [failing_array_program, failing_loop_program])
def test_arguments_are_as_numpy_leaves_them(generate, seed, monkeypatch):
    if seed % 2:
        treat_small_as_large(monkeypatch)
    case = generate(seed)
    function = case.function()
    threads = 3 if seed % 2 else 1
    try:
        caller = exported(function, *case.calls[0], dynamic_axes=case.dynamic_axes, threads=threads)
    except IndexError:  # A constant index that every call reaches. Another fault may come first.
        with pytest.raises((IndexError, ArithmeticError, ValueError, AssertionError)):
            function(*duplicate(case.calls[0]))
        return
    for args in case.calls:
        ours, theirs = [np.array(item, order="C") for item in args], duplicate(args)
        try:
            with np.errstate(all="ignore"):
                function(*theirs)
        except Exception as expected:
            with pytest.raises(type(expected)):
                caller(with_sizes(caller, ours))
        else:
            caller(with_sizes(caller, ours))
        assert_same(ours, list(map(np.asarray, theirs)), case.source, exact=True)
