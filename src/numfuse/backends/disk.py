"""A private, bounded store of bytes that outlives the process. Whatever goes wrong is a miss."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import re
import sys

import numpy as np
import platformdirs

from numfuse.backends import sources

# Entries are spread over 16 folders, each bounded by itself, so that a write lists only a few.
MOST_FOLDER_BYTES = 32 << 20
MOST_FOLDER_ENTRIES = 256
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # An entry, or one being written.
_CHECKSUM_BYTES = 32
_WRITABLE_BY_OTHERS = 0o022
_checked: list[
    object
] = []  # The modules that were loaded when the source was last found unchanged.


def directory() -> str | None:
    """Where entries are kept, or None if the cache is off."""
    return (
        None
        if os.environ.get("NUMFUSE_CACHE") == "0" or not _versions()
        else configured_directory()
    )


def configured_directory() -> str | None:
    """Where entries are kept when the cache is on."""
    if chosen := os.environ.get("NUMFUSE_CACHE_DIR"):
        return os.path.expanduser(chosen)
    # A user with no home gets an error, or a path that still starts with "~".
    with contextlib.suppress(RuntimeError):
        if os.path.isabs(default := platformdirs.user_cache_dir("numfuse")):
            return default
    return None


def _is_source_as_imported() -> bool:
    """If not, this process may hold a mixture of two versions, which no key describes."""
    ours = [module for name, module in sys.modules.copy().items() if name.startswith("numfuse.")]
    loaded = [getattr(module, "__spec__", None) for module in ours]  # A reload makes a new one.
    # An edit can only matter to what was imported after it, so the files are not always listed.
    if list(map(id, loaded)) != list(map(id, _checked)):
        if not sources.IMPORTED or sources.stamp() != sources.IMPORTED:
            return False
        _checked[:] = loaded
    return True


@functools.cache
def _versions() -> bytes:
    versions = repr((sources.IMPORTED, sys.version, sys.abiflags, np.__version__))
    return hashlib.sha256(versions.encode()).digest() if _is_source_as_imported() else b""


def _name(key: str) -> str:
    return hashlib.sha256(_versions() + key.encode()).hexdigest()


def _checksum(name: str, data: bytes) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(data)
    return checksum.digest()


def load(key: str) -> bytes | None:
    """What was stored under this key, by these versions of numfuse, NumPy and Python."""
    if (root := directory()) is None:
        return None
    name = _name(key)
    try:
        with open(os.path.join(root, f"code-{name[0]}", name), "rb") as file:
            # An entry is machine code, so one that someone else could have written is never run.
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(file.fileno())
    except OSError:
        return None
    return data if checksum == _checksum(name, data) else None


def store(key: str, data: bytes) -> None:
    root, size = directory(), _CHECKSUM_BYTES + len(data)
    if root is None or size > MOST_FOLDER_BYTES or not _is_source_as_imported():
        return
    name = _name(key)
    folder = os.path.join(root, f"code-{name[0]}")
    draft = os.path.join(folder, f"{name}.{os.urandom(8).hex()}")
    try:
        for level in (root, folder):
            os.makedirs(level, 0o700, exist_ok=True)
        _make_room(folder, size)
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.writelines([_checksum(name, data), data])
        os.replace(draft, os.path.join(folder, name))
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(draft)


def entries(root: str) -> list[str]:
    """The paths of the files that are ours. The directory may hold others."""
    pattern = os.path.join(glob.escape(root), "code-[0-9a-f]", "*")
    return sorted(path for path in glob.glob(pattern) if _OURS.fullmatch(os.path.basename(path)))


def _make_room(folder: str, size: int) -> None:
    """Remove the entries that were used longest ago. Another process may be doing the same."""
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path := os.path.join(folder, name))
            found.append((status.st_mtime_ns, status.st_size, path))
    for count, (_, length, path) in enumerate(sorted(found, reverse=True), 2):
        size += length
        if count > MOST_FOLDER_ENTRIES or size > MOST_FOLDER_BYTES:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
