"""The native services that generated code calls: threads and memory."""
