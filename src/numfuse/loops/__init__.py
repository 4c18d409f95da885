"""The target-neutral loop program, and the lowering of graphs to it."""
