"""The public functions and classes, which `numfuse` exports."""
