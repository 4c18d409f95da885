"""The graph: types, dimensions, nodes and the tools that walk them."""
