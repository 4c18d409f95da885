"""Python's version, for the results that differ between its releases."""

import sys

# Type checkers would skip the code for other versions behind a test of `sys.version_info` itself.
PYTHON: tuple[int, int] = sys.version_info[:2]
