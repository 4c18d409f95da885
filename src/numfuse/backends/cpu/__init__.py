"""Native code for the host processor."""
