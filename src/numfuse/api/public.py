"""The functions and classes that `numfuse` offers."""

from numfuse.api import subprograms  # noqa: F401  (It lets host calls have compiled callbacks.)
from numfuse.api.checking import check
from numfuse.api.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
)
from numfuse.api.control import cond, fori_loop, scan, while_loop
from numfuse.api.custom import custom_jvp, custom_vjp
from numfuse.api.decorator import jit
from numfuse.api.devices import device_put
from numfuse.api.extending import implements
from numfuse.api.gradients import grad, jvp, value_and_grad, vjp
from numfuse.api.host import host, host_call
from numfuse.api.importing import from_stablehlo
from numfuse.api.jacobians import hessian, jacfwd, jacrev
from numfuse.api.linear_solve import custom_linear_solve
from numfuse.api.markers import checkpoint, stop_gradient
from numfuse.api.meshes import Mesh, P, ShardedArray
from numfuse.api.profiling import profile
from numfuse.api.roots import custom_root
from numfuse.api.shard_map import pmap, shard_map
from numfuse.api.shardings import with_sharding_constraint
from numfuse.api.vectorize import guvectorize, vectorize
from numfuse.api.vmap import vmap
from numfuse.dispatch.settings import disable_jit, is_compiling
from numfuse.errors import CaptureError, HostCallWarning, RecompileWarning
from numfuse.frontend.boundary.signature import ArraySpec
from numfuse.ir.devices import DeviceArray

__all__ = [
    "ArraySpec",
    "CaptureError",
    "DeviceArray",
    "HostCallWarning",
    "Mesh",
    "P",
    "RecompileWarning",
    "ShardedArray",
    "all_gather",
    "all_to_all",
    "axis_index",
    "check",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "custom_vjp",
    "device_put",
    "disable_jit",
    "fori_loop",
    "from_stablehlo",
    "grad",
    "guvectorize",
    "hessian",
    "host",
    "host_call",
    "implements",
    "is_compiling",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "profile",
    "psum",
    "psum_scatter",
    "scan",
    "shard_map",
    "stop_gradient",
    "value_and_grad",
    "vectorize",
    "vjp",
    "vmap",
    "while_loop",
    "with_sharding_constraint",
]
