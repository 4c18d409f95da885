"""Gives a function that involves a mesh the back end that partitions it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from numfuse.backends.mesh.arrays import ShardedArray
from numfuse.dispatch.options import Options
from numfuse.frontend.program import Program


def on_mesh(options: Options, program: Program, items: Sequence[Any]) -> Options:
    """The options for a program that was captured from these flattened inputs."""
    parameters = program.graph.parameters
    given = {
        at: item
        for at, value in enumerate(parameters)
        if value in program.positions
        if isinstance(item := items[program.positions[value]], ShardedArray)
    }
    mesh = program.mesh or next((array.mesh for array in given.values()), None)
    if mesh is None:
        return options
    from numfuse.backends.mesh.choice import backend_for  # It loads LLVM.

    held = {at: array.spec for at, array in given.items() if array.mesh == mesh}
    backend = backend_for(options.backend, options.fast_math, mesh, held)
    return dataclasses.replace(options, backend=backend)
