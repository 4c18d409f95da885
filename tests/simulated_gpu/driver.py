"""Stands in for libcuda and libcublas, with the C signatures and the rules that NVIDIA documents.

Queued work runs as late as it may: when the host waits for it.
"""

import collections
import ctypes
import functools
import itertools
import sys
import threading
import traceback
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

import numpy as np

from simulated_gpu.machine import Fault, Machine, Module, build

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 2, 201, 700
LEGACY_STREAM, CONTEXT, POOL, BLAS_HANDLE = 1, 0xC0, 0xB0, 0xA0
_LONGEST_QUEUE = 1024  # A real launch waits too, when the queue is full.
_SIGNATURES = {}


def entry(*parameters, needs_context=True):
    def register(method):
        _SIGNATURES[method.__name__] = parameters, needs_context
        return method

    return register


def require(condition, message):
    if not condition:
        raise Fault(message)


def _give(address, value, kind=c_void_p):
    kind.from_address(address).value = value


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class Device:
    def __init__(self):
        self.machine, self.lock, self.contexts = Machine(), threading.RLock(), _Contexts()
        self.capacity, self.capability = 1 << 31, (8, 0)
        self.sources = {}  # The LLVM IR that each PTX text was made from.
        self.calls = collections.deque(maxlen=10_000)  # The latest, as names and arguments.
        self.faults = []
        self.queue, self.sizes, self.objects = collections.deque(), {}, {}
        self.numbers = itertools.count(0x1000)
        self.callbacks = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *parameters)(
                functools.partial(self._enter, name)
            )
            for name, (parameters, _) in _SIGNATURES.items()
        }
        self.find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self.callbacks.get(name), c_void_p).value
        )
        # The loader gives the bindings a library that is already loaded under the name they want.
        for name in ("libcuda.so.1", "libcublasLt.so.13", "libcublas.so.13"):
            library = build("libraries.c", name)
            assert ctypes.CDLL(name)._handle == library._handle, f"the real {name} is loaded"
            c_void_p.in_dll(library, "find").value = ctypes.cast(self.find, c_void_p).value

    def _enter(self, name, *arguments):
        with self.lock:
            self.calls.append((name, *arguments))
            try:
                has_context = self.contexts.stack[-1:] == [CONTEXT]
                require(has_context or not _SIGNATURES[name][1], f"{name} needs a context")
                return getattr(self, name)(*arguments) or 0
            except Exception as error:  # None can pass through C.
                self.queue.clear()
                self.faults.append(error)
                traceback.print_exc(file=sys.stderr)
                return ILLEGAL_ADDRESS

    def _new(self, address, item):
        self.objects[number := next(self.numbers)] = item
        _give(address, number)

    def _later(self, stream, work, *arguments):
        require(stream == LEGACY_STREAM, "only the legacy default stream is simulated")
        self.queue.append((work, arguments))
        if len(self.queue) > _LONGEST_QUEUE:
            self.cuCtxSynchronize()

    def _host(self, address, size):
        require(not self.machine.holds(address), "a device address where the host's belongs")
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def _copy(self, stream, target, source, size, sides):
        to, of = (self._host if side == "H" else self.machine.view for side in sides[::-1])
        require(abs(target - source) >= size, "a copy onto itself")
        self._later(stream, lambda: np.copyto(to(target, size), of(source, size)))

    @entry(c_uint, needs_context=False)
    def cuInit(self, flags):
        return INVALID_VALUE if flags else 0

    @entry(c_void_p, needs_context=False)
    def cuDriverGetVersion(self, version):
        _give(version, 13000, c_int)

    @entry(c_void_p, needs_context=False)
    def cuDeviceGetCount(self, count):
        _give(count, 1, c_int)

    @entry(c_void_p, c_int, needs_context=False)
    def cuDeviceGet(self, device, ordinal):
        _give(device, ordinal, c_int)

    @entry(c_void_p, c_int, needs_context=False)
    def cuDeviceTotalMem(self, size, device):
        _give(size, self.capacity, c_size_t)

    @entry(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, value, attribute, device):
        _give(value, dict(zip((75, 76), self.capability, strict=True))[attribute], c_int)

    @entry(c_void_p, c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, context, device):
        _give(context, CONTEXT)

    @entry(c_void_p, needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.stack.append(context)

    @entry(c_void_p)
    def cuCtxPopCurrent(self, context):
        _give(context, self.contexts.stack.pop())

    @entry()
    def cuCtxSynchronize(self):
        while self.queue:
            work, arguments = self.queue.popleft()
            work(*arguments)

    @entry(c_void_p)
    def cuStreamSynchronize(self, stream):
        require(stream == LEGACY_STREAM, "only the legacy default stream is simulated")
        self.cuCtxSynchronize()

    @entry(c_void_p, c_int)
    def cuDeviceGetDefaultMemPool(self, pool, device):
        _give(pool, POOL)

    @entry(c_void_p, c_int, c_void_p)
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require((pool, attribute) == (POOL, 4), "not the pool's release threshold")
        self.threshold = c_uint64.from_address(value).value

    @entry(c_void_p, c_size_t, c_void_p)
    def cuMemAllocAsync(self, pointer, size, stream):
        require(size, "an empty allocation")
        if sum(self.sizes.values()) + size > self.capacity:
            return OUT_OF_MEMORY
        if not self.machine.idle[1 << (size + 256).bit_length()] and size > 1 << 22:
            self.cuCtxSynchronize()  # What has been freed becomes available.
        if (address := self.machine.take(size)) is None:
            return OUT_OF_MEMORY
        self.sizes[address] = size
        self._later(stream, self.machine.open, address, size)
        _give(pointer, address)

    @entry(c_uint64, c_void_p)
    def cuMemFreeAsync(self, address, stream):
        del self.sizes[address]
        self._later(stream, self.machine.close, address)

    @entry(c_void_p, c_int, c_uint64)
    def cuPointerGetAttribute(self, value, attribute, address):
        require(attribute == 9, "not the device's ordinal")
        _give(value, 0, c_int)
        return 0 if self.machine.holds(address) else INVALID_VALUE

    @entry(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy(stream, target, source, size, "HD")

    @entry(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(stream, target, source, size, "DH")

    @entry(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(stream, target, source, size, "DD")

    @entry(c_uint64, c_ubyte, c_size_t, c_void_p)
    def cuMemsetD8Async(self, target, byte, size, stream):
        self._later(stream, lambda: self.machine.view(target, size).fill(byte))

    @entry(c_void_p, c_uint)
    def cuEventCreate(self, event, flags):
        self._new(event, [])

    @entry(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        self.objects[event].append(stream)

    @entry(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        require(self.objects[event] and not flags, "a wait for an event that was not recorded")

    @entry(c_void_p)
    def cuEventDestroy(self, event):
        del self.objects[event]

    @entry(c_void_p, c_char_p)
    def cuModuleLoadData(self, module, image):
        self._new(module, Module(self.machine, self.sources[image.decode()]))

    @entry(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        self._new(function, self.objects[module].kernels[name.decode()])

    @entry(c_void_p)
    def cuModuleUnload(self, module):
        self._later(LEGACY_STREAM, self.objects.pop(module).unload)

    @entry(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, words, extra):
        require(0 < blocks < 2**31 and 0 < threads <= 256, "a grid's size")
        require((y, z, ty, tz, shared, extra) == (1, 1, 1, 1, 0, None), "not simulated")
        kernel = self.objects[function]
        places = (c_void_p * len(kernel.parameters)).from_address(words or 0)
        copied = np.array([c_int64.from_address(place).value for place in places], np.int64)
        self._later(stream, kernel.run, copied, blocks, threads)

    @entry(c_void_p)
    def cublasCreate_v2(self, handle):
        _give(handle, BLAS_HANDLE)

    @entry(c_void_p, c_void_p)
    def cublasSetStream_v2(self, handle, stream):
        self.blas_stream = stream

    @entry(
        *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64),
        *(c_void_p, *[c_void_p, c_int, c_int64, c_int64] * 2),
        *(c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64, c_int, c_int),
    )
    def cublasGemmStridedBatchedEx_64(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        dtype = {(0, 68): np.float32, (0, 77): np.float32, (1, 70): np.float64}[c[1], compute]
        require(handle == BLAS_HANDLE and a[1] == b[1] == c[1], "a product's handle or types")
        require(min(m, n, k, count) > 0, "an empty product")
        size = np.dtype(dtype).itemsize
        alpha, beta = (self._host(at, size).view(dtype)[0] for at in (alpha, beta))

        def matrices(operand, rows, columns, turn=0):
            """They are stored by columns, and `turn` transposes what is stored."""
            if turn:
                return matrices(operand, columns, rows).swapaxes(1, 2)
            address, _, leading, stride = operand
            require(leading >= rows and stride >= 0 and address % size == 0, "a matrix's layout")
            extent = (count - 1) * stride + (columns - 1) * leading + rows
            memory = self.machine.view(address, extent * size)
            return np.ndarray(
                (count, rows, columns), dtype, memory, 0, (stride * size, size, leading * size)
            )

        def multiply():
            left, right = matrices(a, m, k, turn_a), matrices(b, k, n, turn_b)
            result = matrices(c, m, n)
            require(
                not any(np.shares_memory(result, x) for x in (left, right)), "a product in place"
            )
            with np.errstate(all="ignore"):
                result[...] = alpha * (left @ right) + (beta * result if beta else 0)

        self._later(self.blas_stream, multiply)


_made, _making = [], threading.Lock()


def device():
    with _making:
        if not _made:
            _made.append(Device())
    return _made[0]
