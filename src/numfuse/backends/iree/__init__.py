"""The IREE back end."""
