"""The simulated hardware: device memory, and kernels that are compiled for this processor."""

import collections
import ctypes
import pathlib
import re
import subprocess
import tempfile

import numpy as np

from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.target import host

HEAP, TRACKED = 1 << 32, 1 << 28  # Races are found in the first part, which has the small blocks.
LARGEST_TRACKED = 1 << 19
GUARD = 256  # Also the alignment that the driver promises.
POISON = 0xFF  # As a float, NaN.
MOST_SHARED_BYTES = 48 << 10

_POINTER = r"ptr(?: addrspace\(\d\))?"
_TYPE = r"(<\d+ x \w+>|\w+)"
# Each finds a type, an address and an alignment, and has the kind that `sim_access` takes.
_ACCESSES = {
    re.compile(rf"  \S+ = load {_TYPE}, ({_POINTER} .*?), align (\d+)"): 0,
    re.compile(rf"  store (i8) 1, ({_POINTER} .*?), align (\d+)"): 2,  # An alarm.
    re.compile(rf"  store {_TYPE} .*?, ({_POINTER} .*?), align (\d+)"): 1,
}
_ATOMIC = re.compile(rf"  \S+ = atomicrmw \w+ ({_POINTER} .*?), {_TYPE} .*, align (\d+)")
_SHARED = re.compile(r"^@(shared[\w.]+) = internal .*?addrspace\(3\) global (.*) undef.*$", re.M)
_KERNEL = re.compile(r"define ptx_kernel void @(\w+)\(([^\n]*)\{\n(.*?)\n\}", re.S)


class Fault(Exception):
    """The program has broken a rule of the GPU or of its driver."""


def build(source, name):
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/{name}", pathlib.Path(__file__).with_name(source)
        options = "-O2", "-fPIC", "-shared", f"-Wl,-soname,{name}"
        subprocess.run(["cc", *options, source, "-o", path], check=True)
        return ctypes.CDLL(path)


class Machine:
    def __init__(self):
        self.grid = build("grid.c", "libgrid.so")
        self.grid.create_heap(ctypes.c_size_t(HEAP), ctypes.c_size_t(TRACKED))
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self.grid.run_grid.argtypes = pointer, pointer, number, number, number, pointer, number
        self.start, flags = (
            pointer.in_dll(self.grid, name).value for name in ("heap", "allocated")
        )
        self.bytes, self.flags = (
            np.frombuffer((ctypes.c_char * HEAP).from_address(address), np.uint8)
            for address in (self.start, flags)
        )
        self.ends = {True: GUARD, False: TRACKED}
        self.idle = collections.defaultdict(collections.deque)
        self.rooms = {}

    def take(self, size):
        """An address that nothing else has, or None. It cannot be used until it is `opened`."""
        room, is_small = 1 << (size + GUARD).bit_length(), size <= LARGEST_TRACKED
        if self.idle[room]:
            address = self.idle[room].popleft()
        elif self.ends[is_small] + room <= (TRACKED if is_small else HEAP):
            address = self.start + self.ends[is_small]
            self.ends[is_small] += room
        else:
            return None
        self.rooms[address] = room
        return address

    def open(self, address, size):
        at = address - self.start
        self.bytes[at : at + size], self.flags[at : at + size] = POISON, 1

    def close(self, address):
        at, room = address - self.start, self.rooms.pop(address)
        self.flags[at : at + room] = 0
        self.idle[room].append(address)

    def holds(self, address):
        return 0 <= address - self.start < HEAP

    def view(self, address, size):
        at = address - self.start
        if not self.holds(address) or not self.flags[at : at + size].all():
            raise Fault(f"{size} bytes at {address:#x} are not all in one allocation")
        return self.bytes[at : at + size]


def _size(llvm_type):
    count, element = re.fullmatch(r"(?:[<\[](\d+) x )?(\w+)[>\]]?", llvm_type).groups()
    bits = {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(element) or int(element[1:])
    return -(-int(count or 1) * bits // 8)


def _checked(lines):
    """The lines, with a call of `sim_access` before each load and store."""
    for number, line in enumerate(lines):
        found = [
            (*match.groups(), kind) for at, kind in _ACCESSES.items() if (match := at.match(line))
        ]
        if match := _ATOMIC.match(line):
            found = [(match[2], match[1], match[3], 2)]
        assert found or not re.match(r"  (\S+ = load|store) ", line), line
        for llvm_type, address, alignment, kind in found[:1]:
            yield f"  %address{number} = ptrtoint {address} to i64"
            operands = f"%address{number}", _size(llvm_type), alignment, kind
            yield f"  call void @sim_access({', '.join(f'i64 {item}' for item in operands)})"
        yield line


class Kernel:
    def __init__(self, module, name, signature, body):
        self.module, self.name = module, name
        self.parameters = re.findall(r"(?:^|, )(ptr|i64) ", signature)
        self.waits = "@llvm.nvvm.bar" in body or "@llvm.nvvm.shfl" in body
        used = dict.fromkeys(re.findall(r"@(shared[\w.]+)", body))
        self.shared = np.array([module.shared[item] for item in used], np.int64).reshape(-1, 2)
        assert self.shared[:, 1].sum() <= MOST_SHARED_BYTES

    def starter(self):
        """A function that takes the parameters from an array."""
        yield f"define void @start_{self.name}(ptr %words) {{"
        for at, kind in enumerate(self.parameters):
            yield f"  %place{at} = getelementptr i64, ptr %words, i64 {at}"
            yield f"  %word{at} = load {kind}, ptr %place{at}"
        listed = ", ".join(f"{kind} %word{at}" for at, kind in enumerate(self.parameters))
        yield from (f"  call void @{self.name}({listed})", "  ret void", "}")

    def run(self, words, blocks, threads):
        machine, code = self.module.machine, self.module.library.address(f"start_{self.name}")
        for kind, word in zip(self.parameters, words.tolist(), strict=True):
            if kind == "ptr" and not (machine.holds(word) and word % 16 == 0):
                raise Fault(f"{self.name} got {word:#x}, which is no aligned device address")
        shared = self.shared.ctypes.data, len(self.shared)
        if machine.grid.run_grid(code, words.ctypes.data, blocks, threads, self.waits, *shared):
            message = (ctypes.c_char * 200).in_dll(machine.grid, "fault").value.decode()
            raise Fault(f"{self.name}: {message}")


class Module:
    """LLVM IR that was optimised for NVPTX. Its intrinsics become calls of `grid.c`."""

    def __init__(self, machine, text):
        self.machine, self.shared = machine, {}
        for name, llvm_type in _SHARED.findall(text):
            self.shared[name] = machine.take(_size(llvm_type)), _size(llvm_type)
            machine.open(*self.shared[name])
        found = (re.match(_KERNEL, part) for part in re.split(r"\n(?=define )", text))
        self.kernels = {match[1]: Kernel(self, *match.groups()) for match in found if match}
        text = _SHARED.sub(r"@\1 = external addrspace(3) global \2", text).replace("ptx_kernel", "")
        text = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda at: f"@sim_{at[1].replace('.', '_')}", text)
        lines = [*_checked(text.splitlines()), "declare void @sim_access(i64, i64, i64, i64)"]
        lines += [line for kernel in self.kernels.values() for line in kernel.starter()]
        imports = {name: address for name, (address, _) in self.shared.items()}
        for name in {"sim_access", *re.findall(r"@(sim_\w+)", text)}:
            imports[name] = ctypes.cast(machine.grid[name], ctypes.c_void_p).value
        if self.kernels:
            code = engine.object_code("\n".join(lines), host(), engine.Effort.LEAST)
            self.library = engine.Library(code, [f"start_{at}" for at in self.kernels], imports)

    def unload(self):
        for address, _ in self.shared.values():
            self.machine.close(address)
        self.kernels.clear()
        self.library = None
