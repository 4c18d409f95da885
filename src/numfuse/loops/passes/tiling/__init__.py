"""The passes that make tile steps: see `loops.ir.tiles`."""
