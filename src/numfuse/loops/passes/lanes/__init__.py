"""The passes that run a loop's iterations side by side, in vector lanes."""
