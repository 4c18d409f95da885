"""Runs exported functions from a generated C program, natively or under an emulator."""

import builtins
import functools
import math
import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import assert_same, duplicate

import numfuse as nf
from numfuse.backends import Unsupported
from numfuse.backends.c.export import export_c
from numfuse.backends.c.header import c_type
from numfuse.backends.c.interface import Interface, ParameterKind
from numfuse.ir import dims
from numfuse.ir.graph import values_in
from numfuse.ir.standalone import Port, Role, Standalone
from numfuse.ops.effects import HostCall

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
_IMPORT = re.compile(
    r"mem(cpy|move|set)|malloc|calloc|posix_memalign|free|[dz][a-z]+_"
    r"|pthread_\w+|sched_yield|sigfillset|atexit|getpid"
)
VALGRIND = ("valgrind", "-q", "--error-exitcode=99", "--leak-check=full", "--partial-loads-ok=no")


@dataclass(frozen=True)
class Machine:
    triple: str | None = None
    cpu: str | None = None
    compiler: tuple = ("gcc", "-std=c99")
    runner: tuple = ()

    def build(self, program, *inputs):
        run(*self.compiler, *STRICT, "-o", program, *inputs, "-pthread", "-lm")
        return [*self.runner, program]


NATIVE = Machine()
CPLUSPLUS = Machine(compiler=("g++", "-std=c++11"))
CHECKED = Machine(compiler=("gcc", "-std=c99", "-DPLAIN_MALLOC"), runner=VALGRIND)
ARM = Machine(
    "aarch64-linux-gnu",
    compiler=("aarch64-linux-gnu-gcc", "-std=c99", "-static"),
    runner=("qemu-aarch64", "-cpu", "cortex-a53"),  # It has nothing beyond ARMv8.0.
)
IS_X86 = platform.machine() == "x86_64"


def run(*command, data=None):
    done = subprocess.run(list(map(str, command)), input=data, capture_output=True, timeout=120)
    assert not done.returncode, f"{command[0]}: {done.returncode}\n{done.stderr.decode()}"
    return done.stdout


class Caller:
    """An export and its C program. It is called with an array for each parameter of the graph."""

    def __init__(self, standalone, machine=NATIVE, **options):
        self._folder = tempfile.TemporaryDirectory()
        folder, self.graph = Path(self._folder.name), standalone.graph
        header, self.code = export_c(
            standalone, folder, "tested", machine.triple, cpu=machine.cpu, **options
        )
        self.header, self.interface = header.read_text(), Interface(standalone, "tested")
        # The link would hide a call of a compiler's helper, such as __truncsfhf2.
        imports = run("nm", "-u", "-j", self.code).decode().split()
        assert all(map(_IMPORT.fullmatch, imports)), imports
        if "LAPACK" in self.header and machine.triple:
            raise Unsupported("the cross compiler has no LAPACK")
        sizes = ", ".join(self._argument(item) for item in self.interface.sizes)
        arguments = "".join(f"{self._argument(item)}, " for item in self.interface.parameters)
        macros = {"COUNT": len(self.interface.parameters), "SIZES": sizes, "ARGUMENTS": arguments}
        self.command = machine.build(
            folder / "caller",
            *(f"-D{name}={value}" for name, value in macros.items()),
            *(f"-I{folder}", Path(__file__).with_name("caller.c"), self.code),
            *["-llapack", "-lblas"] * ("LAPACK" in self.header),
        )

    def _argument(self, item):
        is_count = item.kind in (ParameterKind.CAPACITY, ParameterKind.SHAPE)
        pointer = f"({'int64_t' if is_count else c_type(item.value.dtype)} *)"
        by_value = item.kind in (ParameterKind.SIZE, ParameterKind.NUMBER, ParameterKind.CAPACITY)
        return f"{'*' * by_value}{pointer}buffers[{self.interface.parameters.index(item)}]"

    def exchange(self, buffers):
        """The status, its message, and what the buffers hold afterwards."""
        data = b"".join(np.int64(item.nbytes).tobytes() + item.tobytes() for item in buffers)
        head, _, data = run(*self.command, data=data).partition(b"\0")
        status, _, message = head.decode().partition(" ")
        ends = np.cumsum([0, *(item.nbytes for item in buffers)])
        after = [
            np.frombuffer(data[start:stop], item.dtype).reshape(item.shape).copy()
            for item, start, stop in zip(buffers, ends, ends[1:], strict=False)
        ]
        return int(status), message, after

    def __call__(self, arguments):
        sizes = {item.value: int(arguments[item.position]) for item in self.interface.sizes}
        parameters, shapes = self.interface.parameters, {}

        def buffer(item):
            value = item.value
            if item.position < len(arguments):
                return np.asarray(arguments[item.position], value.dtype)
            if self.interface.is_known(value.shape):
                shape = [dims.substitute(size, sizes.get) for size in value.shape]
            else:
                shape = shapes.get(item.spelling, (0,) * value.ndim)
            if item.kind is ParameterKind.RESULT:
                return np.full([max(size, 0) for size in shape], 77).astype(value.dtype)
            return np.array(
                math.prod(shape) if item.kind is ParameterKind.CAPACITY else shape, np.int64
            )

        while True:
            before = list(map(buffer, parameters))
            status, message, after = self.exchange(before)
            outcome = list(zip(parameters, before, after, strict=True))
            found = {
                at.spelling: tuple(new) for at, _, new in outcome if at.kind is ParameterKind.SHAPE
            }
            if found == shapes or (status and not message.startswith("BufferError")):
                break
            shapes = found
        for item, old, new in outcome:
            if item.kind is ParameterKind.WRITTEN:
                arguments[item.position][...] = new
            elif item.kind is ParameterKind.READ:
                assert old.tobytes() == new.tobytes(), f"{item.name} was changed"
        if status:
            name = message.split(":")[0].split()[0]
            kinds = {"LinAlgError": np.linalg.LinAlgError, "CaptureError": nf.CaptureError}
            raise (kinds.get(name) or getattr(builtins, name, Exception))(message)
        results = [new for item, _, new in outcome if item.kind is ParameterKind.RESULT]
        return [*results, *(arguments[at] for _, at in sorted(self.graph.writes.items()))]


def exported(function, *args, machine=NATIVE, dynamic_axes=None, **options):
    lowered = nf.jit(function, dynamic_axes=dynamic_axes).lower(*args)
    return Caller(lowered._standalone(True, is_exact=True), machine, **options)


def with_sizes(caller, arrays):
    values = caller.graph.parameters[len(caller.interface.sizes) :]
    lengths = {
        dims.as_atom(size): length
        for value, array in zip(values, arrays, strict=True)
        for size, length in zip(value.shape, array.shape, strict=True)
    }
    return [*(lengths[item.value] for item in caller.interface.sizes), *arrays]


def compare(caller, function, *args, exact=False):
    """Results and changes equal NumPy's. The arguments are arrays and numbers."""
    ours, theirs = [np.array(item) for item in args], duplicate(args)
    with np.errstate(all="ignore"):
        want = list(map(np.asarray, nf.tree.leaves(function(*theirs))))
    got = caller(with_sizes(caller, ours))
    assert_same(got[: len(want)], want, exact=exact)
    assert_same(ours, list(map(np.asarray, theirs)), "arguments", exact)


def check(function, *args, exact=False, **options):
    caller = exported(function, *args, **options)
    compare(caller, function, *args, exact=exact)
    return caller


class Backend:
    """Puts any test through an export: NUMFUSE_TEST_BACKEND=export.callers:Arm."""

    def __init__(self, machine=NATIVE, threads=1, fast_math=False):
        self.machine, self.threads, self.fast_math = machine, threads, fast_math

    def compile(self, graph):
        for node in graph.walk():
            if isinstance(node.op, HostCall):
                raise Unsupported("a host call", node.location)
        sizes = set(values_in(size for value in graph.parameters for size in value.shape))
        ports = [Port("p", Role.SIZE if item in sizes else Role.ARRAY) for item in graph.parameters]
        order = [at for at in range(len(graph.results)) if at not in graph.writes]
        results = [f"r{at}" for at in order]
        assert order == list(range(len(order)))
        standalone = Standalone(graph, ports, results, {}, "", self.fast_math)
        return Caller(standalone, self.machine, threads=self.threads)

    def as_text(self, graph, stage):
        raise Unsupported("there is no text")


Arm = functools.partial(Backend, ARM)
