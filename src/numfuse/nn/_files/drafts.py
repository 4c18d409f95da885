"""Replaces a file all at once, by renaming a finished draft that lies beside it.

A writer holds a lock on its draft, which the system releases however the process ends. So a draft
that can be locked has been abandoned, and the next writer in that folder deletes it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NAME = ".numfuse-{}.draft"


def _sweep(folder: Path) -> None:
    for draft in folder.glob(_NAME.format("[0-9a-f]" * 32)):
        with contextlib.suppress(OSError):  # It is in use, gone, or not ours to delete.
            descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                draft.unlink()
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def _locked_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        draft = folder / _NAME.format(uuid.uuid4().hex)
        with draft.open("xb") as file:
            try:
                with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is swept.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Else it was swept before the lock was taken.
                    yield draft, file
                    return
            finally:
                draft.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Make a rename survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends without an error."""
    target = Path(path).resolve()  # Replace what a link points to, and not the link.
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot save to {os.fspath(path)}: it is not a regular file")
    try:
        _sweep(target.parent)
        with _locked_draft(target.parent) as (draft, file):
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    _sync(target.parent)
