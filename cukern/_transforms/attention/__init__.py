"""Turns the Python functions that program attention into graphs."""
