"""Gives each test an empty disk cache, and can put any back end through the tests.

NUMFUSE_TEST_BACKEND is a back end's name, or `module:attribute` for its class. It then stands in
wherever a test asks for "reference". A test that it refuses is skipped, as is one that needs a
graph break. The modules that ask for no such thing are left out of `tests/frontend` and
`tests/transforms`.
"""

import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from numfuse import CaptureError
from numfuse.backends import registry

MOST_REFUSED = 0.02  # The share of random programs, beside one more for the sake of short runs.

if os.environ.get("NUMFUSE_TEST_BACKEND"):
    collect_ignore = [
        "properties/test_open_programs.py",  # Other back ends need one whole graph.
        *(
            str(path)
            for folder in ("frontend", "transforms")
            for path in Path(__file__).with_name(folder).glob("test_*.py")
            if not re.search(r'"reference"|BACKENDS|import .*\bcheck\b', path.read_text())
        ),
    ]


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder = tempfile.TemporaryDirectory(prefix="numfuse-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["NUMFUSE_CACHE_DIR"] = folder.name
    os.environ.pop("NUMFUSE_CACHE", None)
    os.environ.setdefault("NUMFUSE_VERIFY", "1")  # Subprocesses inherit it.
    if name := os.environ.get("NUMFUSE_TEST_BACKEND"):
        registry.BUILT_IN["reference"] = name if ":" in name else registry.home(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Chromium, and the C compiler that builds the simulated GPU.
        if {"browser", "device", "make_gpu"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.system)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except CaptureError as error:  # Capture is the same for every back end.
        if not os.environ.get("NUMFUSE_TEST_BACKEND"):
            raise
        pytest.skip(f"refused: {error.message}")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    """A compiler that refused every random program would never be wrong."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if hasattr(session.config, "workerinput") or os.environ.get("NUMFUSE_TEST_BACKEND"):
        return
    passed, refused = (
        sum("test_random_programs.py" in report.nodeid for report in reporter.stats.get(kind, ()))
        for kind in ("passed", "skipped")
    )
    if refused > MOST_REFUSED * (passed + refused) + 1:
        reporter.write_line(f"\n{refused} of {passed + refused} random programs were refused")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir=os.environ["NUMFUSE_CACHE_DIR"]) as folder:
        monkeypatch.setenv("NUMFUSE_CACHE_DIR", folder)
        yield folder
