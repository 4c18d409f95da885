"""Graph passes. Each returns a new graph that computes the same results."""
