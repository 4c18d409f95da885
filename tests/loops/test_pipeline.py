"""The pass runner names the pass that broke a graph or a program, and passes log their choices."""

import dataclasses
import logging
import math

import numpy as np
import pytest

import numfuse as nf
from numfuse.ir.types import GraphError
from numfuse.loops import pipeline
from numfuse.loops.ir.printer import with_memory_plan
from numfuse.loops.ir.program import Block
from numfuse.passes import pipeline as graph_pipeline


def scaled(x, factor):
    return x * factor


def loops(function, *arguments):
    return nf.jit(function, strict=True).lower(*arguments).as_text("loops")


def without_first_step(program):
    return dataclasses.replace(program, body=Block(program.body.steps[1:]))


@pytest.fixture
def verifying(monkeypatch):
    monkeypatch.setenv("NUMFUSE_VERIFY", "1")


def test_a_loop_pass_that_breaks_its_program_is_named(verifying, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, ("careless", without_first_step)])
    with pytest.raises(GraphError, match="not in scope") as caught:
        loops(scaled, np.ones(9), 2.0)
    assert "after the pass `careless` on `scaled`" in caught.value.__notes__


def test_a_graph_pass_that_breaks_its_graph_is_named(verifying, monkeypatch):
    def careless(graph, *unused, **options):
        return dataclasses.replace(graph, nodes=graph.nodes[1:])

    monkeypatch.setattr(graph_pipeline, "simplify", careless)
    with pytest.raises(GraphError) as caught:
        loops(scaled, np.ones(9), 2.0)
    assert "after the pass `simplify` on `scaled`" in caught.value.__notes__


def test_nothing_is_verified_unless_that_is_asked_for(monkeypatch):
    monkeypatch.setenv("NUMFUSE_VERIFY", "0")
    verified = []
    for module in (pipeline, graph_pipeline):
        monkeypatch.setattr(module, "verify", verified.append)
    loops(scaled, np.ones(9), 2.0)
    assert not verified


def roots_and_totals(x, y):
    for i in range(len(x)):
        y[i] = math.sqrt(x[i])
    for i in range(1, len(x)):
        y[i] += y[i - 1]
    return np.exp(y - y.max()).sum()


def test_no_pass_changes_the_program_that_it_is_given(monkeypatch):
    seen = []

    def noting(apply):
        def run(program):
            seen.append((program, with_memory_plan(program)))
            return apply(program)

        return run

    monkeypatch.setattr(pipeline, "PASSES", [(name, noting(f)) for name, f in pipeline.PASSES])
    loops(roots_and_totals, np.ones(999), np.ones(999))
    assert len({text for _, text in seen}) > 1
    assert all(with_memory_plan(program) == text for program, text in seen)


def test_decisions_about_loops_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "numfuse.loops"):
        loops(roots_and_totals, np.ones(999), np.ones(999))
    first = roots_and_totals.__code__.co_firstlineno
    assert f"parallelisation of the loop at {__file__}:{first + 1}" in caplog.messages
    refusal = "its iterations may depend on each other"
    assert f"no parallelisation of the loop at {__file__}:{first + 3}: {refusal}" in caplog.messages
