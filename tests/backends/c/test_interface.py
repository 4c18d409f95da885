"""The files of an export, as hand-written C and C++ use them."""

import ctypes
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import export_mnist
import mnist
import numpy as np
import pytest
from backends.c.callers import ARM, CPLUSPLUS, IS_X86, NATIVE, VALGRIND, Machine, run

import numfuse as nf
from numfuse import cli

X = np.arange(6, dtype=np.float32).reshape(2, 3)
WEIGHTS = np.linspace(-1, 1, 3 * 40, dtype=np.float32).reshape(3, 40)


def export(function, *args, to, name="f", dynamic_axes=None, **options):
    return nf.jit(function, dynamic_axes=dynamic_axes).lower(*args).export_c(to, name, **options)


def output(folder, body, *inputs, machine=NATIVE):
    """What a program prints, whose `main` has this body and sees every header in the folder."""
    headers = "".join(f'#include "{file.name}"\n' * 2 for file in sorted(folder.glob("*.h")))
    standard = "".join(f"#include <{name}.h>\n" for name in ("errno", "math", "stdio", "stdlib"))
    source = folder / "main.c"
    source.write_text(f"{standard}{headers}int main(void) {{\n{body}\nreturn 0;\n}}\n")
    return run(*machine.build(folder / "main", source, *(inputs or folder.glob("*.o")))).decode()


def symbols(code, *flags):
    return {line.split()[-1] for line in run("nm", *flags, code).decode().splitlines()}


def pick(x, scale, row):
    return (x @ WEIGHTS)[row] * scale, x.sum()


PICK = """
    const float x[] = {0, 1, 2, 3, 4, 5};
    float row[40], total;
    void *workspace = malloc(PICK_WORKSPACE_BYTES);
    int status = pick(x, 2.0, 1, row, &total, workspace);
    printf("%d %.4f %g\\n", status, row[39], total);
    puts(pick_error(pick(x, 2.0, 2, row, &total, workspace)));
    printf("%s, %s, %s\\n", pick_error(0), pick_error(-1), pick_error(99));
    free(workspace);
"""
PICKED = [
    f"0 {pick(X, 2.0, 1)[0][39]:.4f} 15",
    "IndexError: index ? is out of bounds for axis 0 with size 2"
    f" (test_interface.py:{pick.__code__.co_firstlineno + 1})",
    "success, unknown status, unknown status",
]


@pytest.mark.parametrize("machine", [NATIVE, CPLUSPLUS, ARM], ids=["c", "c++", "arm"])
@pytest.mark.system
def test_two_objects_link_into_one_program(machine, tmp_path):
    files = export(pick, X, 1.0, 0, to=tmp_path, name="pick", target=machine.triple)
    assert files == [tmp_path / "pick.h", tmp_path / "pick.o"] == sorted(tmp_path.iterdir())
    export(pick, X, 1.0, 0, to=tmp_path, name="kernel", target=machine.triple, threads=2)
    other = """
        static char room[KERNEL_WORKSPACE_BYTES];
        if (kernel(x, -1.0, 0, row, &total, room)) return 1;
        printf("%.4f\\n", row[0]);
    """
    printed = output(tmp_path, PICK + other, machine=machine).splitlines()
    assert printed == [*PICKED, f"{pick(X, -1.0, 0)[0][0]:.4f}"]


@pytest.mark.parametrize("library", ["static", "shared"])
@pytest.mark.parametrize("machine", [NATIVE, ARM], ids=["native", "arm"])
@pytest.mark.system
def test_libraries(library, machine, tmp_path):
    options = {"name": "pick", "target": machine.triple, "library": library}
    *_, file = export(pick, X, 1.0, 0, to=tmp_path, **options)
    assert file.name == {"static": "libpick.a", "shared": "libpick.so"}[library]
    if machine is ARM:
        emulator = (*ARM.runner, "-L", "/usr/aarch64-linux-gnu")
        machine = Machine(ARM.triple, compiler=ARM.compiler[:2], runner=emulator)
    flags = f"-L{tmp_path}", "-lpick", f"-Wl,-rpath,{tmp_path}"
    assert output(tmp_path, PICK, *flags, machine=machine).splitlines() == PICKED


@pytest.mark.system
def test_a_static_export_has_no_state_and_calls_almost_nothing(tmp_path):
    def f(x, halves):
        kept, history = x[x > 1], []
        for step in range(len(x)):
            if x[step, :step].sum() > 0:
                history.append(np.sort(x @ x.T, axis=None)[step])
        slope = nf.grad(lambda x: np.sum(np.tanh(x @ x.T)))(x)
        spectrum = np.fft.rfft(x.ravel()) ** 1.5
        return np.median(kept), np.array(history).sum(), slope, spectrum, np.exp(halves) // 3

    header, code = export(f, np.ones((40, 30)), np.ones(9, np.float16), to=tmp_path)
    assert symbols(code, "-u") <= {"memcpy", "memmove", "memset"}
    assert symbols(code, "-g", "--defined-only") == {"f", "f_error", "f_workspace_bytes"}
    assert not re.search(r"\.(data|bss|tbss|tdata)", run("size", "-A", code).decode())
    assert "it allocates nothing" in header.read_text()


@pytest.mark.system
def test_weights_can_be_passed_in(tmp_path):
    header, _ = export(lambda x: x @ WEIGHTS, X, to=tmp_path, embed_weights=False)
    assert "int f(const float *x, const float *WEIGHTS, float *result," in header.read_text()
    body = """
        static float x[6] = {1, 2, 3}, weights[120] = {5}, y[80];
        static char workspace[F_WORKSPACE_BYTES];
        if (f(x, weights, y, workspace)) return 1;
        printf("%g", y[0]);
    """
    assert output(tmp_path, body) == "5"


@pytest.mark.system
def test_dynamic_axes_and_results_of_unknown_size(tmp_path):
    def f(x):
        return np.cumsum(x[1:] * 2)[::-1] + 1, x[x > 1]

    header, _ = export(f, np.ones(5), to=tmp_path, dynamic_axes={"x": {0: "n"}})
    assert re.search(r"result_1 +out +float64\[\?\], at most \[n\]", header.read_text())
    body = """
        const double x[] = {1, 2, 3};
        double sums[2], kept[2];
        int64_t count;
        void *workspace = malloc(f_workspace_bytes(3));
        if (f(3, x, sums, kept, 1, &count, workspace) != F_RESULT_TOO_LARGE) return 1;
        if (f(3, x, sums, kept, count, &count, workspace)) return 2;
        if (f(-1, x, sums, kept, 2, &count, workspace) != F_BAD_ARGUMENT) return 3;
        if (f(3, x, sums, kept, 2, &count, NULL) != F_BAD_ARGUMENT) return 4;
        if (f(INT64_C(1) << 61, x, sums, kept, 2, &count, workspace) != F_OUT_OF_MEMORY) return 5;
        if (f_workspace_bytes(-1) != SIZE_MAX) return 6;
        if (f_workspace_bytes(INT64_C(1) << 61) != SIZE_MAX) return 7;
        printf("%g %g %g %g", sums[0], sums[1], kept[0], kept[1]);
        free(workspace);
    """
    assert output(tmp_path, body) == "11 5 2 3"


@pytest.mark.system
def test_no_name_or_docstring_breaks_the_header(tmp_path):
    def f(int, int_, new, errno, I, result, workspace, größe, λ, _Bool, int64_t, M_PI, tree, mode):  # noqa: E741
        return int + int_ + new + errno + I + result + workspace + größe + λ + tree["*/"][0]

    f.__doc__ = "ends */ int x; /* opens ??/\n*\\\n/ \0 \u202e \ud800 é \r*/ */*/ \\"
    arguments = [*[1.0] * 11, 1j, {"*/": [1.0], "/*": 1.0}, "*/ \n"]
    header, _ = export(f, *arguments, to=tmp_path)
    text = header.read_text("utf-8")
    assert all(part in text for part in ("double int_,", "double new_,", "void *workspace_2)"))
    assert "ends * / int x;" in text
    assert "compiled in: mode = " in text
    body = f'double sum; if (f({"1, " * 14}&sum, NULL)) return 1; printf("%g", sum);'
    for machine in (NATIVE, CPLUSPLUS, Machine(compiler=("gcc", "-include", "complex.h"))):
        assert output(tmp_path, body, machine=machine) == "10"


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: print(x), {}, r"(?s)`print` runs in Python.*test_interface.py"),
        *(
            (np.sin, {"name": name}, "not a C identifier")
            for name in ("", "2f", "a-b", "a\n", "../f", "größe", None)
        ),
        *(
            (np.sin, {"name": name}, "reserved")
            for name in ("int", "class", "_F", "size_t", "llvm")
        ),
        *(
            (np.sin, {"name": name}, "C library")
            for name in ("memcpy", "expf", "main", "y1", "index", "read")
        ),
        *(
            (np.sin, {"target": triple}, "no target")
            for triple in ("", "z80", "aarch64", "riscv64-linux-gnu", "x86_64-pc-windows-msvc")
        ),
        (np.sin, {"target": "x86_64-linux-gnux32"}, "no target"),
        (np.sin, {"target": "aarch64-linux-gnu", "cpu": "x86-64-v3"}, "no CPU level"),
        (np.sin, {"threads": 0}, "threads must be"),
        (np.sin, {"library": "dll"}, "library must be"),
        (np.sin, {"library": "shared", "target": "arm64-apple-darwin"}, "is not installed"),
    ],
)
def test_a_refusal_writes_nothing(function, options, message, tmp_path):
    with pytest.raises(nf.CaptureError, match=message):
        export(lambda x: function(x), X, to=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_only_libraries_need_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([sys.executable, "-c", "exit(1)"]))
    monkeypatch.setenv("PATH", "")
    for library, message in [("static", "needs ar or llvm-ar"), ("shared", "could not make")]:
        with pytest.raises(ValueError, match=message):
            export(pick, X, 1.0, 0, to=tmp_path, library=library)
    assert not list(tmp_path.iterdir())
    assert all(map(os.path.getsize, export(pick, X, 1.0, 0, to=tmp_path)))


@pytest.mark.parametrize(
    ("triple", "start", "machine"),
    [
        ("arm64-apple-darwin", b"\xcf\xfa\xed\xfe", (4, b"\x0c\0\0\1")),
        ("x86_64-apple-macosx13.0", b"\xcf\xfa\xed\xfe", (4, b"\x07\0\0\1")),
        ("aarch64-linux-android24", b"\x7fELF", (18, b"\xb7\0")),
        ("x86_64-linux-android", b"\x7fELF", (18, b"\x3e\0")),
    ],
)
def test_other_systems(triple, start, machine, tmp_path):
    _, code = export(pick, X, 1.0, 0, to=tmp_path, name="pick", target=triple, threads=2)
    data = code.read_bytes()
    assert data.startswith(start)
    assert data.startswith(machine[1], machine[0])
    assert (b"_pick_error\0" in data) == ("apple" in triple)


def mlp(tmp_path, **options):
    model = mnist.mlp(nf.random.key(1))
    for weight in nf.tree.leaves(model):
        weight += np.linspace(0, 0.01, weight.shape[-1])  # Biases of zero would take no room.
    images, axes = np.ones((8, 28, 28, 1), np.float32), {"x": {0: "batch"}}
    _, code = export(lambda x: model(x), images, to=tmp_path, dynamic_axes=axes, **options)
    assert code.stat().st_size - sum(weight.nbytes for weight in nf.tree.leaves(model)) < 50_000
    return code


@pytest.mark.system
def test_the_mlp_is_small_and_uses_neon(tmp_path):
    listing = run("aarch64-linux-gnu-objdump", "-d", mlp(tmp_path, target=ARM.triple)).decode()
    assert len(re.findall(r"fmla\s+v\d+\.4s", listing)) > 50


@pytest.mark.skipif(not IS_X86, reason="these levels are for x86-64")
@pytest.mark.system
def test_the_default_level_runs_on_an_old_processor(tmp_path):
    assert "zmm" in run("objdump", "-d", mlp(tmp_path / "new", cpu="x86-64-v4")).decode()
    assert "ymm" not in run("objdump", "-d", mlp(tmp_path / "old")).decode()
    export(pick, X, 1.0, 0, to=tmp_path, name="pick")
    old = Machine(runner=("qemu-x86_64", "-cpu", "Nehalem"))
    assert output(tmp_path, PICK, machine=old).splitlines() == PICKED


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.system
def test_calls_can_run_at_once(threads, tmp_path):
    def f(x):
        return np.sort(np.tanh(x @ x.T), axis=1) @ x

    inputs = np.random.default_rng(0).standard_normal((16, 150, 120))
    header, _, file = export(f, inputs[0], to=tmp_path, library="shared", threads=threads)
    assert ("pthreads" in header.read_text()) == (threads > 1)
    library = ctypes.CDLL(str(file))

    def call(x):
        result, workspace = np.empty_like(x), np.empty(library.f_workspace_bytes(), np.uint8)
        assert not library.f(x.ctypes, result.ctypes, workspace.ctypes)
        return result

    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_allclose(
            list(executor.map(call, inputs)), list(map(f, inputs)), atol=1e-9
        )


@pytest.mark.system
def test_threads_end_with_their_library_and_leave_a_child_alone(tmp_path):
    *_, file = export(
        lambda x: np.exp(x).sum(), np.ones(10**5), to=tmp_path, threads=3, library="shared"
    )
    (tmp_path / "system.h").write_text(
        "#include <dlfcn.h>\n#include <sys/wait.h>\n#include <unistd.h>\n"
    )
    body = """
        static double x[100000], total;
        static char workspace[F_WORKSPACE_BYTES];
        for (int round = 0; round < 3; round++) {
            void *library = dlopen(LIBRARY, RTLD_NOW);
            int (*call)(const double *, double *, void *), status;
            *(void **)&call = dlsym(library, "f");
            if (call(x, &total, workspace)) return 1;
            if (!fork()) exit(call(x, &total, workspace) || total != 100000);
            if (wait(&status) < 0 || status || dlclose(library)) return 2;
        }
        printf("%g", total);
    """
    # A child is left with the memory of threads that it does not have.
    watched = Machine(runner=(*VALGRIND, "--errors-for-leak-kinds=definite"))
    for machine in (NATIVE, watched):
        assert output(tmp_path, body, f'-DLIBRARY="{file}"', machine=machine) == "100000"


@pytest.mark.system
def test_the_build_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.py").write_text("def predict(x):\n    return x.sum(1)\n")
    command = ["build", "tiny.py:predict", "--arg", "float32[batch,784]", "-o", "out/"]
    for wrong in (["--target", "z80"], ["--name", "a b"], ["--cpu", "fast"], ["-o", "tiny.py"]):
        assert cli.main([*command, *wrong]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1
        assert not (tmp_path / "out").exists()
    assert cli.main([*command, "--target", "aarch64-linux-gnu"]) == 0
    assert capsys.readouterr().out.split() == ["out/predict.h", "out/predict.o"]
    body = """
        static float x[2 * 784] = {1, 2}, y[2];
        if (predict(2, x, y, malloc(predict_workspace_bytes(2)))) return 1;
        printf("%g %g", y[0], y[1]);
    """
    assert output(tmp_path / "out", body, machine=ARM) == "3 0"


def test_the_build_command_refuses_a_host_call_once(tmp_path, capsys, monkeypatch, recwarn):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noisy.py").write_text("def show(x):\n    print(x)\n")
    assert cli.main(["build", "noisy.py:show", "--arg", "float32[3]", "-o", "out/"]) == 1
    assert 'noisy.py", line 2' in capsys.readouterr().err
    assert not recwarn.list
    assert not (tmp_path / "out").exists()


@pytest.mark.system
def test_the_example_reads_digits_in_c(tmp_path, capsys):
    assert export_mnist.main(["--epochs", "1", "--output", str(tmp_path)]) == 0
    in_c, in_python = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert in_c == in_python > 85
