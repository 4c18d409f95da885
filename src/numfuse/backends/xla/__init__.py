"""The back end that compiles with XLA, through jaxlib."""
