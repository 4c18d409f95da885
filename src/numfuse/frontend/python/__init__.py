"""What Python's calls, operators, attributes and statements do to stand-ins."""
