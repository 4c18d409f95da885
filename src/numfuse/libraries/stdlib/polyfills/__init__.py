"""Polyfills of the standard library: see `frontend.polyfills`."""
