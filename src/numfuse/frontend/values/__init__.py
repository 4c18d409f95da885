"""Stand-ins for the user's values, which record what is done to them in a graph."""
