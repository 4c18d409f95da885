"""The disk cache: it hits when it may, never when it must not, and survives damage."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from harness import agree, whole_graph

import numfuse as nf
from numfuse.api import stages
from numfuse.backends import disk, sources

X = np.linspace(-1, 1, 12)


@pytest.fixture(autouse=True)
def steady_source(monkeypatch):
    """Otherwise saving a file while the suite runs would turn the cache off."""
    monkeypatch.setattr(sources, "stamp", lambda: sources.IMPORTED)
    disk._versions.cache_clear()


@pytest.fixture
def optimised(monkeypatch):
    """The graphs that went through the passes."""
    graphs, optimise = [], stages.optimised

    def counted(graph, *options):
        graphs.append(graph)
        return optimise(graph, *options)

    monkeypatch.setattr(stages, "optimised", counted)
    return graphs


def entries(folder):
    return sorted(Path(folder).glob("*/*"))


def test_a_hit_skips_the_passes_and_keeps_every_kind_of_import_and_callback(optimised):
    def function(a, x, n):
        kept = x[x > 0]
        a[0] += np.array([1.0, 2.0] * 24)
        product = np.linalg.solve(a @ a.T + np.eye(48), a[1])
        return product, np.sort(x), np.fft.rfft(x), kept[: len(kept) // 2], x[n]

    a = np.random.default_rng(0).normal(size=(48, 48))
    for _ in range(2):
        fast = nf.jit(function)
        agree(fast, function, a, X, 3)
        agree(fast, function, a, X, 30)
    assert len(optimised) == 1


def test_a_hit_uses_the_python_objects_and_lines_of_its_own_function(optimised):
    def first(x, n):
        return nf.host_call(np.negative, x, x)[n]

    def second(x, n):
        return nf.host_call(np.negative, x, x)[n]

    for function in (first, second):
        with pytest.raises(IndexError) as caught:
            whole_graph(function)(X, 12)
        last = traceback.extract_tb(caught.tb)[-1]
        assert last.lineno == function.__code__.co_firstlineno + 1
    assert len(optimised) == 1

    def adder(amount):
        def add(x):
            return x + amount

        return whole_graph(lambda x: nf.host_call(add, x, x))

    assert [adder(amount)(X)[0] for amount in (1, 2)] == [0, 1]
    assert len(optimised) == 2


def test_a_size_that_only_the_passes_know_is_remembered():
    def function(x):
        return x[x != 0], x[np.arange(len(x)) * 0 == 0]

    for x in [np.zeros((0, 3)), X] * 2:
        agree(nf.jit(function), function, x)


def test_programs_that_differ_slightly_do_not_share(optimised):
    table = [0.5] * 12
    functions = [
        lambda x: x * 0.0,
        lambda x: x * -0.0,
        lambda x: x + 0.0,
        lambda x: x[1:] - x[:-1],
        lambda x: x[:-1] - x[1:],
        lambda x: x * np.array(table),
        lambda x: x * np.array([*table[:-1], 0.25]),
    ]
    for function in functions * 2:
        assert nf.jit(function)(X).tobytes() == function(X).tobytes()
    assert len(optimised) == len(functions)
    nf.jit(functions[0], fast_math=True)(X)
    nf.jit(functions[0])(X.astype(np.float32))
    assert len(optimised) == len(functions) + 2


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache_folder, damage):
    disk.store("key", b"contents")
    (path,) = entries(cache_folder)
    assert (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0
    DAMAGE[damage](path)
    assert disk.load("key") is None
    disk.store("key", b"contents")
    assert disk.load("key") == b"contents"


def test_an_entry_under_another_name_is_a_miss(cache_folder):
    disk.store("one", b"1")
    disk.store("two", b"2")
    shutil.copy(*entries(cache_folder))
    assert (disk.load("one"), disk.load("two")) in [(b"1", None), (None, b"2")]


def test_it_can_be_off_or_have_nowhere_to_write(cache_folder, monkeypatch):
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    agree(nf.jit(np.cos), np.cos, X)
    assert not os.listdir(cache_folder)
    monkeypatch.delenv("NUMFUSE_CACHE")
    Path(cache_folder, "file").touch()
    monkeypatch.setenv("NUMFUSE_CACHE_DIR", f"{cache_folder}/file/below")
    agree(nf.jit(np.cos), np.cos, X)


def test_it_is_bounded_and_removes_only_its_own_files(cache_folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_FOLDER_BYTES", 1000)
    monkeypatch.setattr(disk, "MOST_FOLDER_ENTRIES", 3)
    notes = Path(cache_folder, "code-0", "notes.txt")
    notes.parent.mkdir()
    notes.touch()
    for number in range(120):
        disk.store(str(number), bytes(number % 12 * 100))
    assert notes.exists()
    for folder in Path(cache_folder).iterdir():
        sizes = [path.stat().st_size for path in folder.iterdir() if path != notes]
        assert len(sizes) <= 3 and sum(sizes) <= 1000


def test_readers_see_whole_entries_while_others_write(cache_folder):
    versions = [bytes([number]) * 200_000 for number in range(4)] * 10

    def write_and_read(data):
        disk.store("key", data)
        return disk.load("key")

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_and_read, versions)) <= set(versions)
    assert len(entries(cache_folder)) == 1


PROCESS = """
import sys, numfuse as nf
assert not {"llvmlite", "optree", "scipy", "numfuse.frontend"} & set(sys.modules)
import numpy as np
from numfuse.backends.codegen.llvm import engine
compiled, object_code = [], engine.object_code
engine.object_code = lambda *arguments: compiled.append(1) or object_code(*arguments)
fast, a = nf.jit(lambda a: a @ a + 1), np.ones((100, 100))
for path in sys.argv[1:]:
    open(path, "a").write("# An edit.")
loaded = set(sys.modules)
assert (fast(a) == 101).all() and "scipy" not in sys.modules
assert not [name for name in set(sys.modules) - loaded if name.startswith("numfuse")]
print(len(compiled))
"""


def test_a_new_process_compiles_nothing_until_the_source_changes(cache_folder, tmp_path):
    package = shutil.copytree(Path(nf.__file__).parent, tmp_path / "numfuse")

    def compiles(*edited):
        command = [sys.executable, "-c", PROCESS, *edited]
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return int(subprocess.check_output(command, env=environment))

    cold = compiles()
    assert cold > 1 and compiles() == 0
    stored = entries(cache_folder)
    # This process imported the old source, so it may neither trust nor add to the cache.
    assert compiles(package / "passes" / "algebra.py") == cold
    assert entries(cache_folder) == stored
    assert compiles() == cold
