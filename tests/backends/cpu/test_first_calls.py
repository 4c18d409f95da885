"""What shortens a first call: compiling on two threads, and parsing only part of a file."""

import concurrent.futures
import importlib.util
import threading

import numpy as np
import pytest

import numfuse as nf
from numfuse.backends.codegen.runtime.parallel_jobs import alongside
from numfuse.frontend.rewrite import source

MODULE = '''
import numpy as np

def unrelated():
    return 1

class Model:
    __scale = 3.0

    def branch(self, x):
        if x.sum() > 0:
            return np.sqrt(x) * self.__scale
        return x

def after_text(x):
    text = """
def not_code():
"""
    inner = lambda y: y + len(text) if y.sum() > 0 else y
    return inner

TABLE = dict(
first=lambda x: x + 1 if x.sum() > 0 else x,
)
'''


def test_a_function_is_found_with_or_without_the_rest_of_its_file(tmp_path, monkeypatch):
    (path := tmp_path / "model.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    parsed, parse = [], source._parse
    monkeypatch.setattr(source, "_parse", lambda *given: parsed.append(given[0]) or parse(*given))

    def check(function):
        for x in (np.arange(3.0), -np.arange(3.0)):
            assert (nf.jit(function, backend="reference", strict=True)(x) == function(x)).all()

    check(module.Model().branch)
    assert parsed and not any("unrelated" in text for text in parsed)
    check(module.after_text(0))
    check(module.TABLE["first"])


def test_jobs_overlap_and_their_errors_are_raised():
    meeting, threads = threading.Barrier(2, timeout=30), threading.active_count()
    assert alongside(meeting.wait, [meeting.wait]) in (0, 1)
    with pytest.raises(ZeroDivisionError):
        alongside(meeting.wait, [lambda: meeting.wait() / 0])
    assert threading.active_count() == threads


def test_threads_compile_at_once(monkeypatch):
    monkeypatch.setenv("NUMFUSE_CACHE", "0")

    def agrees(size):
        def function(a):
            return np.exp(a @ a.T / size).sum(0)

        a = np.random.default_rng(size).random((size, 70))
        return np.allclose(nf.jit(function)(a), function(a), rtol=1e-12)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, range(50, 58)))
