"""The command-line options that the sharded examples share."""

import argparse

import numfuse as nf


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=2, help="threads or XLA devices (default: 2)")
    parser.add_argument(
        "--engine", choices=["threads", "mpi", "xla"], default="threads", help="mpi needs mpiexec"
    )


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace, axis: str):
    """The mesh, the back end, and a `print` that only the first process obeys."""
    if options.engine == "mpi":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        say = print if world.rank == 0 else lambda *unused: None
        return nf.Mesh({axis: world.size}, comm=world), "cpu", say
    if options.ranks < 1:
        parser.error("--ranks must be at least 1")
    return nf.Mesh({axis: options.ranks}), "xla" if options.engine == "xla" else "cpu", print


def traffic(function, *arguments) -> str:
    """Each collective of a compiled function, with its bytes and its line."""
    found = function.lower(*arguments).cost_analysis().collectives
    return "\n".join(
        f"  {item.title}: {item.bytes_sent:,} bytes, at line {item.lines[0].line}" for item in found
    )
