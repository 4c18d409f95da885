"""Runs partitioned graphs on threads, on MPI ranks and on XLA's devices."""
