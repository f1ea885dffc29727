"""Gathers and scatters, each the gradient of the other."""
