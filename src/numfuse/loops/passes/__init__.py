"""Passes from loop program to loop program, and the analyses that they share."""
