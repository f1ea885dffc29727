"""`python -m cukern warmup`."""
