"""Random graphs, which no pass has tidied, mean on XLA what they mean to the interpreter."""

import os

import numpy as np
import pytest
from backends.cpu.random_graphs import random_graph
from passes import graphs
from passes.test_random_graphs import Program, arguments_for
from stablehlo import outsider

from numfuse.backends import XLA
from numfuse.backends.reference import Reference
from numfuse.ir.interpreter import interpret
from numfuse.ir.rewrite import rewrite
from numfuse.ops import build
from numfuse.ops.effects import HostCall
from numfuse.stablehlo.exporting.capacities import dynamic_axes
from numfuse.stablehlo.exporting.lowering import Consumer
from numfuse.stablehlo.exporting.module import lower

SEEDS = [
    pytest.param(seed, marks=pytest.mark.thorough if seed > 3 else ())
    for seed in range(*map(int, os.environ.get("NUMFUSE_TEST_SEEDS", "0:24").split(":")))
]


def without_host_calls(node):
    return build.add(*node.operands * 2) if isinstance(node.op, HostCall) else None


def assert_equal(got, want):
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_and_writes(seed):
    graph, arguments = random_graph(seed)
    mine, theirs = ([x.copy() for x in arguments] for _ in range(2))
    assert_equal(XLA().compile(graph)(mine), Reference().compile(graph)(theirs))
    assert_equal(mine, theirs)


@pytest.mark.parametrize("seed", SEEDS)
def test_standard_text_with_its_dynamic_axes(seed):
    graph, arguments = random_graph(seed + 10_000, lengths=(1, 2, 3, 5, 8, 17))
    graph = rewrite(graph, without_host_calls)
    module, want = lower(graph, Consumer()), interpret(graph, arguments)
    got = outsider.run(module.text, *arguments[len(dynamic_axes(graph)) :])
    for (position, axis), size in zip(module.padded, got[len(want) :], strict=False):
        got[position] = got[position].take(range(size), axis)
    assert_equal(got[: len(want)], want)


@pytest.mark.parametrize("seed", SEEDS)
def test_regions_faults_host_calls_and_run_time_shapes(seed):
    generator, log, dynamic = np.random.default_rng(seed), [], seed % 2
    graph, _ = graphs.trace(Program(seed, log), *arguments_for(generator, 3, 4), dynamic=dynamic)
    executables = [backend.compile(graph) for backend in (XLA(), Reference())]
    for rows, columns in [(3, 4), (3, 4), (3, 4), (0, 2) if dynamic else (3, 4)]:
        arguments = [rows, columns] * dynamic + arguments_for(generator, rows, columns)
        outcomes = []
        for executable in executables:
            log.clear()
            try:
                results = executable(list(map(np.asarray, arguments)))
            except (ArithmeticError, LookupError) as error:
                results = [np.array(repr(error))]
            outcomes.append([*results, np.array(repr(log))])
        assert_equal(*outcomes)
