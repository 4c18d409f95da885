"""StableHLO, written from graphs and read into them."""
