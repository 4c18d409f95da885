"""Keeps the suite out of the user's disk cache, and gives each test an empty one."""

import os
import tempfile

import pytest


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="numfuse-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["NUMFUSE_CACHE_DIR"] = folder.name
    os.environ.pop("NUMFUSE_CACHE", None)


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir=os.environ["NUMFUSE_CACHE_DIR"]) as folder:
        monkeypatch.setenv("NUMFUSE_CACHE_DIR", folder)
        yield folder
