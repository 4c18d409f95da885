"""Random programs under random shardings give the unsharded result.

For a longer run, set NUMFUSE_TEST_SEEDS to a range such as 1000:2000.
"""

import os
import random

import numpy as np
import pytest
from backends.mesh.kit import MESHES, gathered, random_spec
from harness import agree
from properties.array_programs import array_program
from properties.cases import Verified
from properties.control_programs import control_program
from properties.loop_programs import loop_program
from properties.transform_programs import differentiated_program, mapped_program

import numfuse as nf

SEEDS = range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:48").split(":")))
GENERATORS = [array_program, control_program, loop_program, differentiated_program, mapped_program]


def run(generate, seed, backend, mesh=None):
    case, mesh, choices = generate(seed), mesh or MESHES[seed % 3], random.Random(seed)
    function = case.function()
    specs = tuple(
        random_spec(choices, mesh, item.ndim) if isinstance(item, np.ndarray) else None
        for item in case.calls[0]
    )
    dynamic_axes = case.dynamic_axes if seed % 4 == 0 else None
    plain = nf.jit(function, backend="reference", dynamic_axes=dynamic_axes)
    fast = nf.jit(
        function, backend=backend, mesh=mesh, in_shardings=specs, dynamic_axes=dynamic_axes
    )

    def in_shards(*arguments):
        """Arrays that own their memory go in as shards, with specs that `jit` has to change."""
        given = list(arguments)
        arrays = [leaf for leaf in nf.tree.leaves(given) if isinstance(leaf, np.ndarray)]
        for at, item in enumerate(arguments):
            if (
                isinstance(item, np.ndarray)
                and item.ndim
                and item.flags.carray
                and item.base is None
            ):
                if sum(np.may_share_memory(item, other) for other in arrays) == 1:
                    given[at] = mesh.shard(item, random_spec(choices, mesh, item.ndim))
        try:
            return gathered(fast(*given))
        finally:
            for item, sharded in zip(arguments, given, strict=True):
                if sharded is not item:
                    item[...] = sharded

    call = in_shards if seed % 2 else lambda *arguments: gathered(fast(*arguments))
    for arguments in case.calls[:2]:
        try:
            plain.lower(*arguments)
        except nf.CaptureError as error:
            pytest.skip(f"refused with no mesh too: {error}")
        except Exception:
            pass  # The program's own error, which the sharded one must raise as well.
        try:
            agree(call, plain, *arguments, exact=not case.tolerance)
        except AssertionError as error:
            raise AssertionError(f"differs on {mesh} with {specs}:\n{case}") from error


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
@pytest.mark.parametrize("generate", GENERATORS[:4])
def test_a_few_interpreted_programs(generate, seed):
    run(generate, seed, Verified())


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS[len(SEEDS) // 8 :])
@pytest.mark.parametrize("generate", GENERATORS)
def test_more_interpreted_programs(generate, seed):
    run(generate, seed, Verified())


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
@pytest.mark.parametrize("generate", GENERATORS)
def test_native_programs(generate, seed):
    run(generate, seed, "cpu")
