"""Partitioning: a graph on a mesh becomes a graph for each rank.

`variation` finds which values are local, `planning` chooses a layout for each of the others, and
`ranks` emits one rank's share. `unmapping` instead gives one graph that does the work of all.

Take `sum(x * y)` on two ranks, with `x` cut in halves. The plan cuts `y` and the product likewise.
Each rank multiplies and sums its own half, and one all-reduce adds the two sums.
"""
