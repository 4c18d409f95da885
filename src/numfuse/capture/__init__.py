"""Python function in, graph out: source rewriting, and the hooks that rewritten code calls."""
