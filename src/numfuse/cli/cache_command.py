"""`numfuse cache`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from numfuse.backends import disk
from numfuse.reports.wording import in_bytes


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "cache",
        help="describe or empty the disk cache of compiled code",
        description="Describe or empty the disk cache. NUMFUSE_CACHE_DIR chooses its folder, and "
        "NUMFUSE_CACHE=0 turns it off.",
        epilog="Exit status: 1 if an entry cannot be removed.",
    )
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, run, text in (
        ("info", _info, "print the folder, and the number and size of its entries"),
        ("clear", _clear, "remove every entry, and no other file"),
    ):
        actions.add_parser(name, help=text, description=f"{text.capitalize()}.").set_defaults(
            run=run
        )


def _sizes() -> Iterator[tuple[str, int]]:
    root = disk.configured_directory()
    for path in disk.entries(root) if root else ():
        with contextlib.suppress(FileNotFoundError):  # Another process may be making room.
            yield path, os.stat(path).st_size


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes):,} {'entry' if len(sizes) == 1 else 'entries'}, {in_bytes(sum(sizes))}"


def summary() -> str:
    if (root := disk.configured_directory()) is None:
        return "off: there is no home folder, and NUMFUSE_CACHE_DIR is not set"
    state = "" if disk.directory() else " (turned off)"
    return f"{root}: {_amount([size for _, size in _sizes()])}{state}"


def _info(options: argparse.Namespace) -> int:
    print(summary())
    return 0


def _clear(options: argparse.Namespace) -> int:
    removed, problem = [], ""
    for path, size in _sizes():
        try:
            os.remove(path)
            removed.append(size)
        except FileNotFoundError:
            pass
        except OSError as error:
            problem = f"numfuse: cannot remove {path}: {error.strerror}"
    print(f"removed {_amount(removed)}")
    if problem:
        print(problem, file=sys.stderr)
    return int(bool(problem))
