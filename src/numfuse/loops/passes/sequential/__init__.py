"""The passes for loops whose iterations wait for each other."""
