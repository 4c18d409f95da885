"""Back ends: each turns a graph into something that can be called."""
