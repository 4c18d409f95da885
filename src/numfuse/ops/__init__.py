"""The primitives, a family a file. `build` has shorthand for emitting them."""
