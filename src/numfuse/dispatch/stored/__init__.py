"""A warm start: the disk cache keeps what capture gave, so another process need not capture."""
