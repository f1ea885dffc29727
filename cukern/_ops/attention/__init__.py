"""Attention: the public functions, a NumPy reference, and the backends that cuda.py lists."""
