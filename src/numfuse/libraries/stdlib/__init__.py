"""The built-in functions, `math`, `cmath`, `itertools`, `heapq` and their like."""
