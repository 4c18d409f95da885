"""Compiles and runs StableHLO on one device, through jaxlib."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend as clients
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import _jax

from numfuse.backends.portable.calls import serve
from numfuse.backends.portable.runner import Runner
from numfuse.backends.xla import libraries, rounding
from numfuse.backends.xla.arrays import XLAArray, copied_to
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.types import Array, ArrayType
from numfuse.stablehlo.exporting.builder import Tensor, operation
from numfuse.stablehlo.exporting.capacities import dynamic_axes
from numfuse.stablehlo.exporting.lowering import Consumer
from numfuse.stablehlo.exporting.module import Module, lower

_PLUGINS = {"cuda": "cuda13", "gpu": "cuda13", "tpu": "tpu"}
_NO_SIZES = (
    "XLA compiles once for each size of a dynamic axis, so there is no one program to describe: "
    "leave out `dynamic_axes`"
)


@contextlib.contextmanager
def _running_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise MemoryError(str(error)) from None
        raise


def _client(platform: str | None) -> Any:
    try:
        return clients.get_backend(platform)
    except RuntimeError as error:
        if extra := _PLUGINS.get(platform or ""):
            raise RuntimeError(
                f"XLA has no {platform} device. If this machine has one, run "
                f"`pip install 'jax[{extra}]'`. JAX says: {error}"
            ) from None
        raise


def _call_host(
    platform: str, number: int, operands: Sequence[Tensor], types: Sequence[ArrayType]
) -> list[Tensor]:
    def layouts(arrays: Sequence[Tensor | ArrayType]) -> str:
        orders = (list(range(array.ndim))[::-1] for array in arrays)
        return ", ".join(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in orders)

    attributes = (
        f'call_target_name = "xla_ffi_python_{platform}_callback", has_side_effect = true, '
        f"api_version = 4 : i32, backend_config = {{index = {number} : ui64}}, "
        f"operand_layouts = [{layouts(operands)}], result_layouts = [{layouts(types)}]"
    )
    return operation("custom_call", operands, types, attributes, is_pure=False)


class Loaded:
    def __init__(self, executable: Any, device: Any) -> None:
        self.executable, self._device = executable, device

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with jax.enable_x64(True), _running_out_of_memory():
            outputs: list[Any] = self.executable.execute(jax.device_put(list(inputs), self._device))
            for output in outputs:  # The device may be reading the caller's own memory.
                output.block_until_ready()
        return outputs


class XLAExecutable(Runner):
    def cost_analysis(self) -> dict[str, float]:
        if self.latest is None:
            raise ValueError(f"{_NO_SIZES}, or call the function first")
        loaded = self.latest.compiled[1]
        assert isinstance(loaded, Loaded)
        return dict(loaded.executable.cost_analysis())


class XLARuntime:
    def __init__(self, platform: str | None, position: int, fast_math: bool) -> None:
        self.client = _client(platform)
        devices = self.client.local_devices()
        if not 0 <= position < len(devices):
            raise ValueError(f"there is no device {position}: XLA has {devices}")
        self.device, self.fast_math = devices[position], fast_math
        kind = self.client.platform
        self.lowering_target = Consumer(
            name="XLA",
            rules=libraries.RULES if fast_math else libraries.RULES | rounding.RULES,
            overrides=rounding.OVERRIDES,
            kernels=libraries.kernels(self.device),
            call_host=functools.partial(_call_host, kind) if kind in ("cpu", "gpu") else None,
            scatters_in_order=kind == "cpu",
            fast_math=fast_math,
        )

    def options(self, devices: Sequence[Any]) -> Any:
        """How to compile for these devices, with a replica on each."""
        assignment = np.array(devices).reshape(-1, 1)
        options = clients.get_compile_options(len(devices), 1, device_assignment=assignment)
        # YNNPACK may have products alone: in a reduction, its `maximum` and `minimum` drop NaNs.
        overrides: list[tuple[str, object]] = [
            ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
            ("xla_cpu_enable_fast_min_max", False),
        ]
        if not self.fast_math:
            overrides.append(("xla_allow_excess_precision", False))
            if self.client.platform == "cpu":
                # It would turn `x / 10` into `x * 0.1`, and `log(exp(x))` into `x`.
                overrides.append(("xla_disable_hlo_passes", "algsimp"))
        options.env_option_overrides = overrides
        return options

    def load(self, module: Module) -> Loaded:
        callbacks = [functools.partial(_served, callback) for callback in module.callbacks]
        devices = _jax.DeviceList((self.device,))
        with _running_out_of_memory(), mlir.make_ir_context():
            parsed, options = ir.Module.parse(module.text), self.options([self.device])
            executable = self.client.compile_and_load(parsed, devices, options, callbacks)
        return Loaded(executable, self.device)

    def compile(self, graph: Graph) -> XLAExecutable:
        return XLAExecutable(graph, self)

    def as_text(self, graph: Graph, is_optimised: bool) -> str:
        if dynamic_axes(graph):
            raise ValueError(_NO_SIZES)
        module = lower(graph, self.lowering_target, {})
        if is_optimised:
            return str(self.load(module).executable.get_hlo_text())
        convert = _jax.mlir.mlir_module_to_xla_computation
        return str(convert(module.text, use_tuple_args=False, return_tuple=False).as_hlo_text())

    def fetch(self, buffer: Any) -> Array:
        return np.asarray(buffer)

    def adopt(self, buffer: Any) -> XLAArray:
        return XLAArray(buffer, self.device)

    def put(self, array: Any) -> XLAArray:
        return self.adopt(copied_to(self.device, array))

    def holds(self, array: DeviceArray) -> bool:
        return isinstance(array, XLAArray) and array.place == self.device


def _served(callback: Any, *operands: Array) -> tuple[Array, ...]:
    return tuple(serve(callback, *operands))
