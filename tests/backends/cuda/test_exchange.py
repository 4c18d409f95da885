"""Arrays pass between libraries without a copy."""

import ctypes
import gc
import importlib
import types
import weakref

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same

import numfuse as nf
from numfuse.backends.codegen.runtime import cpython

X = np.arange(24.0).reshape(4, 6)


def double(x):
    x *= 2
    return x.sum(0)


def on_device_type(capsule, kind):
    """A capsule whose DLTensor names another device type. The offsets are those of dlpack.h."""
    is_versioned = "versioned" in repr(capsule)
    address = cpython.in_capsule(capsule, b"dltensor" + b"_versioned" * is_versioned)
    field = ctypes.c_int32.from_address(address + 32 * is_versioned + 8)
    assert {field.value, kind} == {1, 2}
    field.value = kind
    return capsule


class Foreign:
    """Another library's array in the simulated device's memory, by way of NumPy's own DLPack."""

    def __init__(self, array):
        self.array, self.shape, self.streams = array, array.shape, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return on_device_type(self.array.__dlpack__(max_version=max_version), 2)


def memory_of(x, device):
    x.block_until_ready()
    return device.machine.view(x.memory.address, x.nbytes).view(x.dtype).reshape(x.shape)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_consumer_sees_the_same_memory_and_keeps_it(gpu, device, version):
    x = nf.device_put(X, gpu)
    address, capsule = x.memory.address, x.__dlpack__(max_version=version, stream=0x77)
    assert x.__dlpack_device__() == (2, 0)
    (recorded,), (waiting,) = (
        [call for call in device.calls if call[0] == name]
        for name in ("cuEventRecord", "cuStreamWaitEvent")
    )
    assert (recorded[2], waiting[1], waiting[2]) == (1, 0x77, recorded[1])
    on_host = types.SimpleNamespace(__dlpack__=lambda **_: on_device_type(capsule, 1))
    seen = np.from_dlpack(on_host)
    del x
    gc.collect()
    assert seen.ctypes.data == address and address in device.sizes
    assert_same(seen, X)
    del seen
    assert address not in device.sizes


def test_a_producers_memory_is_written_in_place_and_let_go(gpu, device):
    owner = nf.device_put(X, gpu)
    foreign = Foreign(memory_of(owner, device)[...])
    x, alive = nf.device_put(foreign, gpu), weakref.ref(foreign.array)
    assert (x.memory.address, foreign.streams) == (owner.memory.address, [1])
    del foreign
    assert_same(np.asarray(nf.jit(double, backend=gpu)(x)), 2 * X.sum(0))
    assert_same(np.asarray(owner), 2 * X)
    assert alive() is not None
    del x
    gc.collect()
    assert alive() is None


def test_awkward_memory_is_handled_or_refused(gpu, device):
    owner = nf.device_put(np.arange(9.0), gpu)
    memory, fast = memory_of(owner, device), nf.jit(double, backend=gpu)
    assert fast(nf.device_put(Foreign(memory[1:]), gpu)) == 72  # It is not aligned for wide loads.
    assert_same(np.asarray(owner), np.arange(9.0) * 2)
    with pytest.raises(ValueError, match="contiguous"):
        nf.device_put(Foreign(memory[::2]), gpu)
    first, second = nf.device_put((Foreign(memory[:6]), Foreign(memory[2:8])), gpu)
    with pytest.raises(nf.backends.Unsupported, match="shares its memory"):
        nf.jit(lambda a, b: np.add(a, b, out=a), backend=gpu)(first, second)
    memory.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(nf.device_put(Foreign(memory), gpu))


def test_a_capsule_with_no_version_is_read_only(gpu, device):
    class Immutable(Foreign):
        """As JAX's arrays, it takes `max_version` and still gives the old kind of capsule."""

        def __dlpack__(self, *, stream=None, max_version=None):
            return super().__dlpack__(stream=stream)

    owner = nf.device_put(X, gpu)
    x = nf.device_put(Immutable(memory_of(owner, device)), gpu)
    with pytest.raises(ValueError, match="read-only"):
        nf.jit(double, backend=gpu)(x)
    assert_same(np.asarray(nf.jit(lambda x: double(x.copy()), backend=gpu)(x)), 2 * X.sum(0))
    assert_same(np.asarray(owner), X)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.float16, np.complex64, ml_dtypes.bfloat16])
def test_dtypes_survive_dlpack(gpu, dtype):
    x = nf.device_put(X.astype(dtype), gpu)
    again = gpu.put(x)
    assert (again.memory.address, again.shape, again.dtype) == (x.memory.address, X.shape, dtype)


def test_copies_on_request(gpu):
    x = nf.device_put(X, gpu)
    assert_same(np.from_dlpack(x, device="cpu"), X)
    with pytest.raises(BufferError):
        np.from_dlpack(x, device="cpu", copy=False)
    copied = types.SimpleNamespace(
        __dlpack__=lambda **options: x.__dlpack__(copy=True, **options),
        __dlpack_device__=x.__dlpack_device__,
    )
    other = gpu.put(copied)
    x.assign(X * 2)
    assert_same(np.asarray(other), X)


def test_the_cuda_array_interface_goes_both_ways(gpu):
    x = nf.device_put(X, gpu)
    interface = x.__cuda_array_interface__
    assert (interface["typestr"], interface["shape"], interface["stream"]) == ("<f8", (4, 6), 1)
    other = types.SimpleNamespace(__cuda_array_interface__=interface | {"stream": 2}, shape=X.shape)
    nf.jit(double, backend=gpu)(nf.device_put(other, gpu))
    assert_same(np.asarray(x), 2 * X)


@pytest.mark.gpu
def test_an_array_of_jax_is_never_written():
    theirs = importlib.import_module("jax.numpy").asarray(X, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        nf.jit(double, backend="cuda")(nf.device_put(theirs, "cuda"))
    assert theirs.tolist() == X.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_pytorch_and_cupy_share_memory(name):
    library = importlib.import_module(name)
    theirs = library.asarray(X, **({"device": "cuda"} if name == "torch" else {}))
    result = nf.jit(double, backend="cuda")(nf.device_put(theirs, "cuda"))
    assert theirs.tolist() == (2 * X).tolist()
    library.from_dlpack(result)[0] = -1
    assert np.asarray(result).tolist() == [-1, *2 * X.sum(0)[1:]]
