"""Which engine runs a function on a mesh."""

from __future__ import annotations

from collections.abc import Mapping

from numfuse.backends.cpu.backend import CPU
from numfuse.backends.mesh.emission import RankCPU
from numfuse.backends.mesh.ranks import OnRanks
from numfuse.backends.protocol import Backend
from numfuse.backends.reference import Reference
from numfuse.backends.xla.backend import XLA
from numfuse.errors import Unsupported, needs_extra
from numfuse.ir.meshes import Grid, P


def backend_for(asked: Backend, fast_math: bool, mesh: Grid, held: Mapping[int, P]) -> Backend:
    """`held` has the specs of the arguments that come in shards, by position."""
    if isinstance(asked, Reference):
        return OnRanks(asked, fast_math, mesh, held)
    if type(asked) is CPU:
        return OnRanks(RankCPU(asked.target, asked.fast_math), fast_math, mesh, held)
    if isinstance(asked, XLA) and mesh.comm is None:
        with needs_extra("xla", "the XLA back end"):
            from numfuse.backends.mesh.devices import OnDevices
        return OnDevices(asked, mesh, held)
    raise Unsupported(
        f"the {type(asked).__name__} back end cannot run on this mesh",
        hint='use backend="cpu", or backend="xla" with a mesh that has no `comm`',
    )
